# Rendered from deploy/chart by `make manifests`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-admission
  namespace: moorage
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-admission
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  # Not `create`, or a replica that is still stopping could register again after an uninstall.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [moorage-admission]
    verbs: [patch]
  # To tell them which users the ConfigMaps trust.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies]
    resourceNames: [moorage-no-forged-users, moorage-no-missing-users]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-admission
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-admission}
subjects:
  - {kind: ServiceAccount, name: moorage-admission, namespace: moorage}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-admission
  namespace: moorage
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yunikorn-configs, yunikorn-defaults]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [moorage-admission]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage-admission
  namespace: moorage
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorage-admission}
subjects:
  - {kind: ServiceAccount, name: moorage-admission, namespace: moorage}
