# Rendered from deploy/chart by `make manifests`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-router
  namespace: default
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-router
  namespace: default
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
spec:
  selector: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-router
  namespace: default
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
spec:
  replicas: 1 # with several, give them a --state to share prefixes and load
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
    spec:
      serviceAccountName: moorage-router
      terminationGracePeriodSeconds: 45 # it drains streams for up to 30 s
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: router}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: moorage:0.1.0
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - route
            # The InferencePool whose endpointPickerRef names this Service.
            - --pool-name=my-pool
            - --pool-namespace=$(NAMESPACE)
            - --bind-address=0.0.0.0 # IPv6 too
            - --grpc-port=9002
            - --grpc-health-port=9003
            - --metrics-port=9090 # its readers need a token: see rbac.yaml
            - --logging-format=json
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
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
