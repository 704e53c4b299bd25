namespace: moorage
labels:
  - pairs: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: agent}
    includeSelectors: true
resources:
  - rbac.yaml
  - daemonset.yaml
