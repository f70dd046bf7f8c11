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
        - name: seaweedfs
          image: chrislusf/seaweedfs:4.18
          # Only the S3 port, which checks keys, listens beyond the pod.
          command:
            - sh
            - -c
            - |
              until wget -q --spider http://127.0.0.1:8888/buckets/checkpoints/; do
                sleep 1
                echo s3.bucket.create -name checkpoints | weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888
              done &
              exec weed server -dir=/data -ip=127.0.0.1 -master.peers=none -master.telemetry=false \
                -master.volumeSizeLimitMB=128 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port=9000 -s3.port.iceberg=0
          envFrom:
            - secretRef: { name: s3-credentials }
          readinessProbe:
            httpGet: { path: /healthz, port: 9000 }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
          volumeMounts:
            - { name: data, mountPath: /data }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: s3 }
