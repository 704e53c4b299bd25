resources:
  - definition.yaml
