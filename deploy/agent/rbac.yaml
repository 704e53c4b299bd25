# Rendered from deploy/chart by `make manifests`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-agent
  namespace: moorage
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-agent
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [create, patch]
  - apiGroups: [node.katalyst.kubewharf.io]
    resources: [customnoderesources]
    verbs: [create]
  - apiGroups: [node.katalyst.kubewharf.io]
    resources: [customnoderesources/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # For its offer and its pressure taint, and to take them back once they are turned off.
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  - {"apiGroups":[""],"resources":["pods/eviction"],"verbs":["create"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-agent}
subjects:
  - {kind: ServiceAccount, name: moorage-agent, namespace: moorage}
