{{- if and (include "moorage.isMonitored" .) (or .Values.scheduler.enabled .Values.shadow.enabled) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: moorage-dashboard
  namespace: {{ include "moorage.namespace" . }}
  labels: {grafana_dashboard: "1"} # which Grafana's sidecar looks for
data:
  moorage.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
