# For kind or minikube: CPUs only, with an S3 server in the cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
  - s3.yaml
secretGenerator:
  # For a store that only this cluster can reach. Replace both values anywhere else.
  - name: s3-credentials
    literals:
      - AWS_ACCESS_KEY_ID=local-user
      - AWS_SECRET_ACCESS_KEY=local-password
    options:
      disableNameSuffixHash: true
patches:
  - patch: |-
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: finetune
      data:
        STORAGE_PATH: s3://checkpoints/runs?endpoint_override=s3:9000&scheme=http
        MODEL: tiny
        STEPS: "300"
        SAVE_STEPS: "100"
        AWS_DEFAULT_REGION: us-east-1
        AWS_EC2_METADATA_DISABLED: "true"
  # Optional, so that without the Secret the job starts and says what it lacks, instead of staying pending.
  - target: { kind: RayJob }
    patch: |-
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/envFrom/-
        value: { secretRef: { name: s3-credentials, optional: true } }
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/envFrom/-
        value: { secretRef: { name: s3-credentials, optional: true } }
