namespace: default # that of the InferencePool
resources:
  - rbac.yaml
  - deployment.yaml
