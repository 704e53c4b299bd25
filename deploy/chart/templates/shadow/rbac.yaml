{{- if .Values.shadow.enabled }}
{{- include "moorage.scheduler.reading" (list . "shadow") }}
{{- end }}
