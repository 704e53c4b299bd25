apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-admission
spec:
  replicas: 2
  template:
    spec:
      serviceAccountName: moorage-admission
      priorityClassName: system-cluster-critical
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: admission
          image: moorage
          args:
            - admission
            - --listen=0.0.0.0:9089
            - --service=moorage-admission
            - --scheduler-name=moorage
            - --only-named # without this, every new pod is sent to Moorage
            - --logging-format=json
          ports:
            - {name: https, containerPort: 9089}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # for its certificate
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-admission
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-admission
spec:
  ports:
    - {name: https, port: 443, targetPort: https}
