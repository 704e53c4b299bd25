namespace: moorage
resources:
  - rbac.yaml
  - daemonset.yaml
