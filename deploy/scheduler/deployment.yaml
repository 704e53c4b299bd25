apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-scheduler
spec:
  replicas: 2 # a leader and a standby
  template:
    spec:
      serviceAccountName: moorage-scheduler
      priorityClassName: system-cluster-critical
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: moorage
          args:
            - run
            - --scheduler-name=moorage
            - --leader-elect
            - --secure-port=10259
            - --bind-address=0.0.0.0
            - --logging-format=json
          env:
            - name: NAMESPACE # the only place where it looks for queues
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME # Events about reloaded files are recorded on this pod
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: https, containerPort: 10259}
          # No CPU limit: a throttled leader could miss renewing its Lease.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # for the self-signed certificate
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-scheduler
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-scheduler
spec:
  clusterIP: None # for Prometheus to find each replica
  ports:
    - {name: https, port: 10259, targetPort: https}
