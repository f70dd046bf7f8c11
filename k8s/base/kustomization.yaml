apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayjob.yaml
# The RayJob's name becomes the run's name. The cluster's own name would change at each retry.
replacements:
  - source: { kind: RayJob, fieldPath: metadata.name }
    targets:
      - select: { kind: RayJob }
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.metadata.annotations.[ray-ckpt-bridge/run-name]
