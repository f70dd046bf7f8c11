apiVersion: v1
kind: ServiceAccount
metadata:
  name: finetune
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: finetune
data:
  STORAGE_PATH: s3://my-bucket/runs
  SCRIPT: finetune.py
  WORKERS: "2"
  MODEL: distilbert/distilgpt2
  STEPS: "2000"
  SAVE_STEPS: "500"
  EXTRA_OPTIONS: ""
  # On SIGTERM, Ray warns the job and waits this long. It must cover one step, the local write of a save and its copy
  # to another pod, and stay below the pods' grace period. The upload may take longer.
  RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "100"
  RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S: "2"
  RAY_USAGE_STATS_ENABLED: "0"
  # Downloads go to the same volume as the output.
  RAY_CKPT_CACHE: /scratch/restores
  HF_HOME: /scratch/huggingface
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: finetune-script
data:
  run.sh: |
    exec python "/app/$SCRIPT" --storage-path "$STORAGE_PATH" --name "$RUN_NAMESPACE-$RUN_NAME" \
      --model "$MODEL" --steps "$STEPS" --save-steps "$SAVE_STEPS" --save-every 15min \
      --workers "$WORKERS" --output-dir /scratch/output $EXTRA_OPTIONS
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  # This is also the run's name: it stays the same when the job is retried. Give each job its own.
  name: &job-name finetune
spec:
  # A script, as variables written here would be expanded in the submitter's pod, which has none of them.
  entrypoint: sh /etc/finetune/run.sh
  # Losing the head ends the Ray job. Each retry builds a new cluster, and the run resumes there.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  # After a last failure, the agents have 15 minutes to finish an upload that it cut short.
  ttlSecondsAfterFinished: 960
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
      containers:
        - name: submitter
          image: ray-ckpt-bridge:0.2.0
          resources:
            requests: { cpu: 100m, memory: 256Mi }
  rayClusterSpec:
    rayVersion: 2.61.0
    # Ray does not start without a token. The operator makes one, and gives it to every pod and to the submitter.
    authOptions: { mode: token }
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: finetune
          terminationGracePeriodSeconds: 120
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
          containers:
            # No command: the operator then runs `ray start --block` as the process that gets SIGTERM.
            - name: ray
              image: ray-ckpt-bridge:0.2.0
              envFrom:
                - configMapRef: { name: finetune }
              env:
                - name: RUN_NAME
                  value: *job-name
                - name: RUN_NAMESPACE
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.namespace
              resources:
                requests: { cpu: 500m, memory: 4Gi, ephemeral-storage: 2Gi }
                limits: { memory: 4Gi }
              volumeMounts:
                - { name: scratch, mountPath: /scratch }
                - { name: script, mountPath: /etc/finetune }
          volumes:
            - name: scratch
              emptyDir: {}
            - name: script
              configMap: { name: finetune-script }
    workerGroupSpecs:
      - groupName: trainers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-cpus: "1"
        template:
          spec:
            serviceAccountName: finetune
            terminationGracePeriodSeconds: 120
            securityContext:
              runAsNonRoot: true
              runAsUser: 1000
              fsGroup: 1000
            containers:
              - name: ray
                image: ray-ckpt-bridge:0.2.0
                envFrom:
                  - configMapRef: { name: finetune }
                env:
                  # A snapshot's second copy then stays in its zone. It is empty where pods lack this label.
                  - name: RAY_NODE_ZONE
                    valueFrom: { fieldRef: { fieldPath: "metadata.labels['topology.kubernetes.io/zone']" } }
                resources:
                  # docs/kuberay.md has the formula for ephemeral-storage. Snapshots add none: they use spare memory.
                  requests: { cpu: "1", memory: 4Gi, ephemeral-storage: 8Gi }
                  limits: { memory: 6Gi }
                volumeMounts:
                  - { name: scratch, mountPath: /scratch }
            volumes:
              # On the node's disk, not in memory; one volume, as hard links cannot cross mounts.
              - name: scratch
                emptyDir: {}
