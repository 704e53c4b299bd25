{{- if include "moorage.hasWebhook" . }}
{{- $namespace := include "moorage.namespace" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-admission
  namespace: {{ $namespace }}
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
{{ include "moorage.binding" (list "ClusterRole" "moorage-admission" "moorage-admission" $namespace list) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-admission
  namespace: {{ $namespace }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yunikorn-configs, yunikorn-defaults]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [moorage-admission]
    verbs: [get, patch]
{{ include "moorage.binding" (list "Role" "moorage-admission" "moorage-admission" $namespace list) }}
{{- end }}
