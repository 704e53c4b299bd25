{{- if .Values.shadow.enabled }}
{{- include "moorage.scheduler.running" (list . "shadow") }}
{{- end }}
