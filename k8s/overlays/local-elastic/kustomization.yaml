# The local overlay on 1 to 4 workers, and long enough to delete a pod and watch the job shrink and grow.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../local
components:
  - ../../components/elastic
patches:
  - patch: |-
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: finetune
      data:
        STEPS: "5000"
        SAVE_STEPS: "1000"
        EXTRA_OPTIONS: --resize-seconds 5
