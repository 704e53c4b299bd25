{{- if .Values.scheduler.enabled }}
{{- if and (has "default-scheduler" .Values.schedulerNames) .Values.scheduler.replicas }}
{{- fail "schedulerNames: kube-scheduler places the pods of default-scheduler, Moorage's own among them. Set admission.allPods=true to be sent every pod, or run Moorage as a static pod with scheduler.replicas=0; see docs/deploying.md" }}
{{- end }}
{{- include "moorage.scheduler.running" (list . "scheduler") }}
{{- end }}
