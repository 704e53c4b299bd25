apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai]
    resources: [inferencemodelrewrites, inferenceobjectives]
    verbs: [list, watch]
  - apiGroups: [inference.networking.x-k8s.io]
    resources: [inferencemodelrewrites, inferencemodels, inferenceobjectives, inferencepools]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorage-router}
subjects: [{kind: ServiceAccount, name: moorage-router}]
