{{- if include "moorage.isMonitored" . }}
{{- $name := print .Release.Name "-metrics" }}
{{- $namespace := include "moorage.namespace" . }}
{{- $ports := dict "scheduler" "https" "shadow" "https" "agent" "http" "router" "metrics" }}
# An account that may read metrics and nothing else, so that Prometheus need not send its own token
# to a port whose certificate it cannot check.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  annotations: {kubernetes.io/service-account.name: {{ $name }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - {nonResourceURLs: [/metrics, /ws/v1/metrics], verbs: [get]}
{{ include "moorage.binding" (list "ClusterRole" $name $name $namespace list) }}
{{- range $component, $port := $ports }}
{{- if (get $.Values $component).enabled }}
{{- $router := eq $component "router" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $router | ternary $.Values.router.name (print "moorage-" $component) }}
  namespace: {{ $namespace }}
  labels: {{ toJson $.Values.monitoring.labels }}
spec:
  namespaceSelector:
    matchNames: [{{ $router | ternary (include "moorage.routerNamespace" $) $namespace }}]
  selector:
    matchLabels: {{ include "moorage.labels" (list $ $component) }}
  podMetricsEndpoints:
    - port: {{ $port }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: moorage-{{ $component }}}
      {{- if ne $component "agent" }}
      authorization:
        credentials: {name: {{ $name }}, key: token}
      {{- end }}
      {{- if eq $port "https" }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true} # each replica signs its own
      {{- end }}
    {{- if eq $component "scheduler" }}
    # A job of its own, since this page waits while the scheduler is busy, and the alerts must not.
    - port: https
      path: /ws/v1/metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: moorage-queues}
      metricRelabelings:
        - {action: keep, sourceLabels: [__name__], regex: yunikorn_queue_.*}
      authorization:
        credentials: {name: {{ $name }}, key: token}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
