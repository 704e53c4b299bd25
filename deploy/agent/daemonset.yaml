# Rendered from deploy/chart by `make manifests`.
# GKE admits a pod of this class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: moorage-agent
  namespace: moorage
spec:
  hard: {pods: "100k"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: moorage-agent
  namespace: moorage
  labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorage, app.kubernetes.io/component: agent}
      annotations:
        # Where the runtime requires the agent (containerd.toml), the agent itself must still start.
        moorage.dev/start-without-agent: "true"
    spec:
      serviceAccountName: moorage-agent
      priorityClassName: system-node-critical
      nodeSelector:
        moorage.dev/agent: "true"
      tolerations:
        - operator: Exists
      hostPID: false # for load-based eviction: cgroups list only threads that we can see
      securityContext:
        runAsUser: 0 # owns the runtime's socket and the cgroup files
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: moorage:0.1.0
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - agent
            - --listen=:9081
            - --cgroup-root=/host/cgroup
            - --logging-format=json
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: http, containerPort: 9081}
          livenessProbe:
            httpGet: {path: /livez, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: nri, mountPath: /var/run/nri}
            - {name: checkpoint, mountPath: /var/lib/katalyst/qrm_advisor}
            - {name: cgroup, mountPath: /host/cgroup}
            # Not kubelet's whole folder, which holds every pod's Secrets.
            - {name: kubelet-config, mountPath: /var/lib/kubelet/config.yaml, readOnly: true}
            - {name: kubelet-cpus, mountPath: /var/lib/kubelet/cpu_manager_state, readOnly: true}
            - {name: kubelet-devices, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
      volumes:
        # The folder, not the socket, which the runtime makes anew each time it starts.
        - {name: nri, hostPath: {path: /var/run/nri, type: DirectoryOrCreate}}
        - {name: checkpoint, hostPath: {path: /var/lib/katalyst/qrm_advisor, type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # This is the file that kubelet's --config names.
        - {name: kubelet-config, hostPath: {path: "/var/lib/kubelet/config.yaml", type: FileOrCreate}}
        - {name: kubelet-cpus, hostPath: {path: "/var/lib/kubelet/cpu_manager_state", type: File}}
        # The folder, since kubelet replaces its checkpoint whenever it gives out a device.
        - {name: kubelet-devices, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
