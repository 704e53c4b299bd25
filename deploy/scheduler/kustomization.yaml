namespace: moorage
resources:
  - rbac.yaml
  - deployment.yaml
  - users.yaml
