# The scheduler with no right to write, judging the pods of default-scheduler.
nameSuffix: -shadow
labels:
  - pairs: {app.kubernetes.io/component: shadow}
    includeSelectors: true
resources:
  - ../scheduler
replicas:
  - {name: moorage-scheduler, count: 1}
patches:
  - target: {name: moorage-scheduler-write}
    patch: |
      {$patch: delete, kind: Any, metadata: {name: any}}
  - target: {name: moorage-no-forged-users}
    patch: |
      {$patch: delete, kind: Any, metadata: {name: any}}
  - target: {kind: Deployment}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --scheduler-name=default-scheduler}
      - {op: replace, path: /spec/template/spec/containers/0/args/2, value: --shadow}
      - {op: remove, path: /spec/template/spec/priorityClassName}
