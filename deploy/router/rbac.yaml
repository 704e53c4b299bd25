# Rendered from deploy/chart by `make manifests`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-router
  namespace: default
---
# Bind this to Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-router-metrics-reader
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
# To ask the API server who is reading the metrics port, and whether they may.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-router-auth
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
  - {kind: ServiceAccount, name: moorage-router, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-router
  namespace: default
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
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorage-router}
subjects:
  - {kind: ServiceAccount, name: moorage-router, namespace: default}
