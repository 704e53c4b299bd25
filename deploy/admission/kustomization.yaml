namespace: moorage
labels:
  - pairs: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
    includeSelectors: true
resources:
  - rbac.yaml
  - deployment.yaml
  - users.yaml
