# Rendered from deploy/chart by `make manifests`.
# GKE admits a pod of this class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: moorage-admission
  namespace: moorage
spec:
  hard: {pods: "1000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-admission
  namespace: moorage
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
---
# The webhook fills in these three. They are made here so that they are also removed with it.
apiVersion: v1
kind: Secret
metadata:
  name: moorage-admission
  namespace: moorage
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-admission
  namespace: moorage
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
spec:
  selector: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-admission
  namespace: moorage
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
    spec:
      serviceAccountName: moorage-admission
      priorityClassName: system-cluster-critical
      tolerations:
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
          operator: Exists
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: admission}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: admission
          image: moorage:0.1.0
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - admission
            - --listen=:10250
            - --service=moorage-admission
            - --scheduler-name=moorage
            - --only-named # without this, every new pod is sent to Moorage
            - --logging-format=json
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: https, containerPort: 10250}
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
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: moorage-admission
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: moorage-admission
