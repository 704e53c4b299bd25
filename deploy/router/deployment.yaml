apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-router
spec:
  replicas: 1 # with more, add --state=redis://HOST:6379 so that they share prefixes and load
  template:
    spec:
      serviceAccountName: moorage-router
      terminationGracePeriodSeconds: 45 # it drains streams for up to 30 s
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: moorage
          args:
            - route
            - --pool-name=my-pool # the InferencePool whose endpointPickerRef names this Service
            - --pool-namespace=$(NAMESPACE)
            - --bind-address=0.0.0.0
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
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-router
spec:
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
    - {name: metrics, port: 9090, targetPort: metrics}
