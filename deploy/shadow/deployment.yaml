# Rendered from deploy/chart by `make manifests`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-scheduler-shadow
  namespace: moorage
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: shadow}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-scheduler-shadow
  namespace: moorage
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: shadow}
spec:
  clusterIP: None # for Prometheus to find each replica
  selector: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: shadow}
  ports:
    - {name: https, port: 10259, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-scheduler-shadow
  namespace: moorage
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: shadow}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: shadow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: shadow}
    spec:
      serviceAccountName: moorage-scheduler-shadow
      tolerations:
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
          operator: Exists
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: shadow}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: moorage:0.1.0
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 500m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - run
            - --scheduler-name=default-scheduler
            - --shadow
            - --secure-port=10259
            - --bind-address=0.0.0.0 # IPv6 too
            - --logging-format=json
          env:
            - name: NAMESPACE # the only place where it looks for queues
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_NAME # Events about reloaded files are recorded on this pod
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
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
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
