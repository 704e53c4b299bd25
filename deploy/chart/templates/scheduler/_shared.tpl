{{/* What the scheduler and its shadow have alike. Each takes (list $ COMPONENT). */}}

{{- define "moorage.scheduler.reading" -}}
{{- $root := first . }}{{ $own := get $root.Values (last .) }}
{{- $suffix := eq (last .) "shadow" | ternary "-shadow" "" }}
{{- $account := print "moorage-scheduler" $suffix }}
{{- $role := print "moorage-scheduler-read" $suffix }}
{{- $namespace := include "moorage.namespace" $root -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  {{- include "moorage.rights.read" $root | nindent 2 }}
  {{- if $suffix }}{{ include "moorage.more" $own.extraRules | indent 2 }}{{ end }}
{{ include "moorage.binding" (list "ClusterRole" $role $account $namespace $own.users) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ $namespace }}
rules:
  {{- include "moorage.rights.readInNamespace" $root | nindent 2 }}
{{ include "moorage.binding" (list "Role" $role $account $namespace $own.users) }}
{{- end }}

{{- define "moorage.scheduler.running" -}}
{{- $root := first . }}{{ $values := $root.Values }}{{ $own := get $values (last .) }}
{{- $shadow := eq (last .) "shadow" }}
{{- $name := $shadow | ternary "moorage-scheduler-shadow" "moorage-scheduler" }}
{{- $namespace := include "moorage.namespace" $root }}
{{- $labels := include "moorage.labels" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{ $labels }}
spec:
  replicas: {{ $shadow | ternary 1 $own.replicas }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      {{- with $values.policies }}
      annotations:
        checksum/policies: {{ toJson . | sha256sum | quote }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "moorage.placement" . | indent 6 }}
      containers:
        - name: scheduler
          {{- include "moorage.container" . | nindent 10 }}
          args:
            - run
            {{- range $shadow | ternary $own.schedulerNames $values.schedulerNames }}
            - --scheduler-name={{ . }}
            {{- end }}
            - {{ $shadow | ternary "--shadow" "--leader-elect" }}
            - --secure-port=10259
            - --bind-address=0.0.0.0 # IPv6 too
            - --logging-format=json
            {{- include "moorage.fileFlags" $values | indent 12 }}
            {{- include "moorage.more" $own.extraArgs | indent 12 }}
          env:
            - name: NAMESPACE # the only place where it looks for queues
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME # Events about reloaded files are recorded on this pod
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- if and $values.history.secretName (not $shadow) }}
            - name: MOORAGE_HISTORY
              valueFrom:
                secretKeyRef:
                  name: {{ quote $values.history.secretName }}
                  key: {{ quote $values.history.secretKey }}
            {{- end }}
            {{- include "moorage.more" $own.extraEnv | indent 12 }}
          ports:
            - {name: https, containerPort: 10259}
          startupProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # for the self-signed certificate
            {{- if or $values.config $values.policies }}
            - {name: files, mountPath: /etc/moorage, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- if or $values.config $values.policies }}
        - {name: files, configMap: {name: moorage-files}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{ $labels }}
spec:
  clusterIP: None # for Prometheus to find each replica
  selector: {{ $labels }}
  ports:
    - {name: https, port: 10259, targetPort: https}
{{ include "moorage.budget" (list $name $namespace $labels) }}
{{- include "moorage.quota" (list $name $namespace $own.priorityClassName 1000) }}
{{- end }}
