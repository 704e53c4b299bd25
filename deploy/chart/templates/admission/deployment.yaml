{{- if include "moorage.hasWebhook" . }}
{{- $own := .Values.admission }}
{{- $namespace := include "moorage.namespace" . }}
{{- $labels := include "moorage.labels" (list . "admission") -}}
# The webhook fills in these three. They are made here so that they are also removed with it.
apiVersion: v1
kind: Secret
metadata:
  name: moorage-admission
  namespace: {{ $namespace }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: moorage-admission
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: moorage-admission
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-admission
  namespace: {{ $namespace }}
  labels: {{ $labels }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      serviceAccountName: moorage-admission
      {{- include "moorage.placement" (list . "admission") | indent 6 }}
      containers:
        - name: admission
          {{- include "moorage.container" (list . "admission") | nindent 10 }}
          args:
            - admission
            - --listen=:{{ $own.port }}
            - --service=moorage-admission
            {{- range .Values.schedulerNames }}
            - --scheduler-name={{ . }}
            {{- end }}
            {{- if not $own.allPods }}
            - --only-named # without this, every new pod is sent to Moorage
            {{- end }}
            - --logging-format=json
            {{- include "moorage.more" $own.extraArgs | indent 12 }}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- include "moorage.more" $own.extraEnv | indent 12 }}
          ports:
            - {name: https, containerPort: {{ $own.port }}}
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # for its certificate
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-admission
  namespace: {{ $namespace }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{ include "moorage.budget" (list "moorage-admission" $namespace $labels) }}
{{- include "moorage.quota" (list "moorage-admission" $namespace $own.priorityClassName 1000) }}
{{- end }}
