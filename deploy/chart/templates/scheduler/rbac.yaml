{{- if .Values.scheduler.enabled }}
{{- $namespace := include "moorage.namespace" . }}
{{- $users := .Values.scheduler.users }}
{{- include "moorage.scheduler.reading" (list . "scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-scheduler-write
rules:
  {{- include "moorage.rights.write" . | nindent 2 }}
  {{- include "moorage.more" .Values.scheduler.extraRules | indent 2 }}
{{ include "moorage.binding" (list "ClusterRole" "moorage-scheduler-write" "moorage-scheduler" $namespace $users) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-scheduler-write
  namespace: {{ $namespace }}
rules:
  {{- include "moorage.rights.writeInNamespace" . | nindent 2 }}
{{ include "moorage.binding" (list "Role" "moorage-scheduler-write" "moorage-scheduler" $namespace $users) }}
{{- end }}
