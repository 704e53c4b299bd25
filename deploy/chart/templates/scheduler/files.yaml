{{- if or .Values.scheduler.enabled .Values.shadow.enabled }}
{{- with .Values.queues }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: yunikorn-configs
  namespace: {{ include "moorage.namespace" $ }}
data:
  queues.yaml: {{ include "moorage.text" . }}
{{- end }}
{{- with .Values.settings }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: yunikorn-defaults
  namespace: {{ include "moorage.namespace" $ }}
data:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ kindIs "string" $value | ternary $value (toJson $value) | toJson }}
  {{- end }}
{{- end }}
{{- if or .Values.config .Values.policies }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: moorage-files
  namespace: {{ include "moorage.namespace" . }}
data: {{- include "moorage.files" .Values | indent 2 }}
{{- end }}
{{- end }}
