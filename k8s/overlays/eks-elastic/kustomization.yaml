# The eks overlay, on 1 to 4 spot workers: as many as there are.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../eks
components:
  - ../../components/elastic
