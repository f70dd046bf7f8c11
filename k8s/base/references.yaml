# Where a RayJob names other objects, and itself, so that a nameSuffix gives a second job its own settings and run.
nameReference:
  - kind: RayJob
    fieldSpecs:
      - { kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/containers/env/value }
  - kind: ConfigMap
    fieldSpecs:
      - { kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/containers/envFrom/configMapRef/name }
      - { kind: RayJob, path: spec/rayClusterSpec/workerGroupSpecs/template/spec/containers/envFrom/configMapRef/name }
      - { kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/volumes/configMap/name }
  - kind: Secret
    fieldSpecs:
      - { kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/containers/envFrom/secretRef/name }
      - { kind: RayJob, path: spec/rayClusterSpec/workerGroupSpecs/template/spec/containers/envFrom/secretRef/name }
  - kind: ServiceAccount
    fieldSpecs:
      - { kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/serviceAccountName }
      - { kind: RayJob, path: spec/rayClusterSpec/workerGroupSpecs/template/spec/serviceAccountName }
