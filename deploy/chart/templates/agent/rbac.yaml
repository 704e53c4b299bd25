{{- if .Values.agent.enabled }}
{{- $own := .Values.agent }}
{{- $namespace := include "moorage.namespace" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-agent
  namespace: {{ $namespace }}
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
  {{- if eq $own.policy "dynamic" }}
  # For its offer and its pressure taint, and to take them back once they are turned off.
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  {{- end }}
  {{- if or $own.reclaim (regexMatch "--enable-(reclaim|cpu-pressure-eviction)" (join " " $own.extraArgs)) }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  {{- include "moorage.more" $own.extraRules | indent 2 }}
{{ include "moorage.binding" (list "ClusterRole" "moorage-agent" "moorage-agent" $namespace list) }}
{{- end }}
