{{- if .Values.router.enabled }}
{{- $own := .Values.router }}
{{- $namespace := include "moorage.routerNamespace" . }}
{{- $labels := include "moorage.labels" (list . "router") }}
{{- if or $own.config $own.policies -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $own.name }}-files
  namespace: {{ $namespace }}
data: {{- include "moorage.files" $own | indent 2 }}
---
{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $own.name }}
  namespace: {{ $namespace }}
  labels: {{ $labels }}
spec:
  replicas: {{ $own.replicas }} # with several, give them a --state to share prefixes and load
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      {{- with $own.policies }}
      annotations:
        checksum/policies: {{ toJson . | sha256sum | quote }}
      {{- end }}
    spec:
      serviceAccountName: {{ $own.name }}
      terminationGracePeriodSeconds: 45 # it drains streams for up to 30 s
      {{- include "moorage.placement" (list . "router") | indent 6 }}
      containers:
        - name: router
          {{- include "moorage.container" (list . "router") | nindent 10 }}
          args:
            - route
            # The InferencePool whose endpointPickerRef names this Service.
            - --pool-name={{ required "router.pool must name an InferencePool" $own.pool }}
            - --pool-namespace=$(NAMESPACE)
            - --bind-address=0.0.0.0 # IPv6 too
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --metrics-port=9090 # its readers need a token: see rbac.yaml
            - --logging-format=json
            {{- include "moorage.fileFlags" $own | indent 12 }}
            {{- include "moorage.more" $own.extraArgs | indent 12 }}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- with $own.stateSecretName }}
            - name: MOORAGE_STATE
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
            {{- end }}
            {{- include "moorage.more" $own.extraEnv | indent 12 }}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          {{- if or $own.config $own.policies }}
          volumeMounts:
            - {name: files, mountPath: /etc/moorage, readOnly: true}
      volumes:
        - {name: files, configMap: {name: {{ $own.name }}-files}}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $own.name }}
  namespace: {{ $namespace }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
    - {name: metrics, port: 9090, targetPort: metrics}
{{ include "moorage.budget" (list $own.name $namespace $labels) }}
{{- include "moorage.quota" (list $own.name $namespace $own.priorityClassName 1000) }}
{{- end }}
