apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: s3
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: s3
spec:
  selector: { app: s3 }
  ports:
    - port: 9000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: s3
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: s3 }
  template:
    metadata:
      labels: { app: s3 }
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: minio
          image: minio/minio:RELEASE.2025-01-20T14-49-07Z
          # A folder in the data directory is a bucket.
          command: [sh, -c, "mkdir -p /data/checkpoints && exec minio server --quiet --certs-dir /tmp/certs /data"]
          env:
            - name: MINIO_ROOT_USER
              valueFrom:
                secretKeyRef: { name: s3-credentials, key: AWS_ACCESS_KEY_ID }
            - name: MINIO_ROOT_PASSWORD
              valueFrom:
                secretKeyRef: { name: s3-credentials, key: AWS_SECRET_ACCESS_KEY }
            - { name: MINIO_UPDATE, value: "off" }
            - { name: MINIO_BROWSER, value: "off" }
          readinessProbe:
            httpGet: { path: /minio/health/ready, port: 9000 }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
          volumeMounts:
            - { name: data, mountPath: /data }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: s3 }
