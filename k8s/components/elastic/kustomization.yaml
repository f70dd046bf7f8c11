# Makes the workers an autoscaling group, and the job elastic. WORKERS must name minReplicas and maxReplicas.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: finetune
      data:
        SCRIPT: elastic.py
        WORKERS: 1-4
  - target: { kind: RayJob }
    patch: |-
      - op: add
        path: /spec/rayClusterSpec/enableInTreeAutoscaling
        value: true
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas
        value: 1
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas
        value: 4
