namespace: default # that of the InferencePool
labels:
  - pairs: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
    includeSelectors: true
resources:
  - rbac.yaml
  - deployment.yaml
