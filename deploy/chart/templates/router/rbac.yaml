{{- if .Values.router.enabled }}
{{- $name := .Values.router.name }}
{{- $namespace := include "moorage.routerNamespace" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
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
  {{- include "moorage.more" .Values.router.extraRules | indent 2 }}
{{ include "moorage.binding" (list "Role" $name $name $namespace list) }}
---
# To ask the API server who is reading the metrics port, and whether they may.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-auth
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
# Bind this to Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-metrics-reader
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
{{- end }}
