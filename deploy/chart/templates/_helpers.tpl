{{/* Most of these take (list $ COMPONENT), where COMPONENT is also the key of its values. */}}

{{- define "moorage.labels" -}}
{{- $router := (first .).Values.router.name | trimPrefix "moorage-" | quote -}}
{app.kubernetes.io/name: moorage, app.kubernetes.io/component: {{ eq (last .) "router" | ternary $router (last .) }}}
{{- end }}

{{/* Takes (list VALUE WHAT-AUTO-MEANS), and is empty for false. */}}
{{- define "moorage.on" -}}
{{- if eq (toString (first .)) "auto" | ternary (last .) (first .) }}true{{ end -}}
{{- end }}

{{- define "moorage.hasWebhook" -}}
{{- include "moorage.on" (list .Values.admission.enabled .Values.scheduler.enabled) -}}
{{- end }}

{{- define "moorage.isMonitored" -}}
{{- $found := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" -}}
{{- include "moorage.on" (list .Values.monitoring.enabled $found) -}}
{{- end }}

{{- define "moorage.namespace" -}}
{{- .Release.Namespace | quote -}}
{{- end }}

{{- define "moorage.routerNamespace" -}}
{{- .Values.router.namespace | default .Release.Namespace | quote -}}
{{- end }}

{{/* A file's content, given as text or as a map. */}}
{{- define "moorage.text" -}}
{{- kindIs "string" . | ternary . (toYaml .) | toJson -}}
{{- end }}

{{/* The data of a ConfigMap with a configuration and policy files. Takes values that have those. */}}
{{- define "moorage.files" -}}
{{- with .config }}
config.yaml: {{ include "moorage.text" . }}
{{- end }}
{{- range $name, $source := .policies }}
{{ $name }}.py: {{ toJson $source }}
{{- end }}
{{- end }}

{{- define "moorage.fileFlags" -}}
{{- if .config }}
- --config=/etc/moorage/config.yaml
{{- end }}
{{- range keys .policies | sortAlpha }}
- --plugin=/etc/moorage/{{ . }}.py
{{- end }}
{{- end }}

{{/* Where a component's pods may run. */}}
{{- define "moorage.placement" -}}
{{- $root := first . }}{{ $own := get $root.Values (last .) }}
{{- with $own.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
{{- with $own.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $own.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- if ne (last .) "agent" }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{ include "moorage.labels" . }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}
{{- end }}

{{/* What all containers have alike. */}}
{{- define "moorage.container" -}}
{{- $root := first . }}{{ $image := $root.Values.image -}}
image: {{ $image.repository }}:{{ $image.tag | default $root.Chart.AppVersion }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{- toYaml (get $root.Values (last .)).resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Continues a list with the user's items. */}}
{{- define "moorage.more" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list NAME NAMESPACE PRIORITY-CLASS MOST-PODS). */}}
{{- define "moorage.quota" -}}
{{- if hasPrefix "system-" (index . 2) }}
---
# GKE admits a pod of this class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ index . 0 }}
  namespace: {{ index . 1 }}
spec:
  hard: {pods: {{ index . 3 | quote }}}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ index . 2 }}]}
{{- end }}
{{- end }}

{{/* Takes (list NAME NAMESPACE LABELS). */}}
{{- define "moorage.budget" -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ index . 0 }}
  namespace: {{ index . 1 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ index . 2 }}
{{- end }}

{{/* Takes (list KIND NAME ACCOUNT NAMESPACE USERS), and binds the role of that name. */}}
{{- define "moorage.binding" -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 0 }}Binding
metadata:
  name: {{ index . 1 }}
  {{- if eq (index . 0) "Role" }}
  namespace: {{ index . 3 }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 0 }}, name: {{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 2 }}, namespace: {{ index . 3 }}}
  {{- range index . 4 }}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: {{ quote . }}}
  {{- end }}
{{- end }}
