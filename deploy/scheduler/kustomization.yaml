namespace: moorage
labels:
  - pairs: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: scheduler}
    includeSelectors: true
resources:
  - rbac.yaml
  - deployment.yaml
  - users.yaml
