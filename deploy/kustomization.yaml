# kubectl apply --kustomize deploy
# Each part works without the others; docs/chart.md says what each needs.
resources:
  - namespace.yaml
  - scheduler
  - admission
  # - shadow
  # - agent
  # - topology
  # - router
images:
  - name: moorage
    newName: registry.example.com/moorage # where you pushed the image
    newTag: 0.1.0
