# The scheduler with no right to write, judging the pods of default-scheduler.
namespace: moorage
resources:
  - rbac.yaml
  - deployment.yaml
