{{- if include "moorage.isMonitored" . }}
{{- $on := dict "scheduler" (and .Values.scheduler.enabled .Values.scheduler.replicas) }}
{{- $_ := set $on "admission" (include "moorage.hasWebhook" .) }}
{{- $_ = set $on "agent" .Values.agent.enabled }}
{{- $_ = set $on "router" .Values.router.enabled }}
{{- $groups := list }}
{{- range (.Files.Get "alerts.yaml" | fromYaml).groups }}
{{- if get $on (trimPrefix "moorage-" .name) }}{{ $groups = append $groups . }}{{ end }}
{{- end }}
{{- with $groups }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}
  namespace: {{ include "moorage.namespace" $ }}
  labels: {{ toJson $.Values.monitoring.labels }}
spec:
  groups: {{- toYaml . | nindent 4 }}
{{- end }}
{{- end }}
