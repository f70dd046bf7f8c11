# For EKS: spot GPU workers, an on-demand head, and a role in place of keys. Set the four values marked "yours".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - patch: |-
      apiVersion: v1
      kind: ServiceAccount
      metadata:
        name: finetune
        annotations:
          eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/finetune # yours, with iam-policy.json
  - patch: |-
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: finetune
      data:
        STORAGE_PATH: s3://my-bucket/runs # yours
        AWS_DEFAULT_REGION: us-east-1 # yours
        AWS_EC2_METADATA_DISABLED: "true"
        EXTRA_OPTIONS: --gpu
  - target: { kind: RayJob }
    patch: |-
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/nodeSelector
        value: { eks.amazonaws.com/capacityType: ON_DEMAND }
      - op: add
        path: /spec/submitterPodTemplate/spec/nodeSelector
        value: { eks.amazonaws.com/capacityType: ON_DEMAND }
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/nodeSelector
        value: { eks.amazonaws.com/capacityType: SPOT }
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
        value: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: { cpu: "3", memory: 12Gi, ephemeral-storage: 8Gi, nvidia.com/gpu: "1" }
          limits: { memory: 12Gi, nvidia.com/gpu: "1" }
images:
  - name: ray-ckpt-bridge
    newName: my-registry/ray-ckpt-bridge # yours
