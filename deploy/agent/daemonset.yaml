apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: moorage-agent
spec:
  template:
    spec:
      serviceAccountName: moorage-agent
      priorityClassName: system-node-critical
      # Opt-in, since it needs NRI and changes the CPUs of running containers.
      nodeSelector:
        moorage.dev/agent: "true"
      tolerations:
        - {operator: Exists}
      securityContext:
        runAsUser: 0 # owns the runtime's socket and the cgroup files
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: moorage
          args:
            - agent
            - --listen=0.0.0.0:9081
            - --cgroup-root=/host/cgroup
            - --procfs=/host/proc
            - --logging-format=json
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: http, containerPort: 9081}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          livenessProbe:
            httpGet: {path: /livez, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: nri, mountPath: /var/run/nri}
            - {name: checkpoint, mountPath: /var/lib/katalyst/qrm_advisor}
            - {name: kubelet, mountPath: /var/lib/kubelet, readOnly: true}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: proc, mountPath: /host/proc, readOnly: true}
      # For load-based eviction, also set hostPID: cgroups list only threads that we can see.
      volumes:
        # The folder, not the socket, which the runtime makes anew each time it starts.
        - {name: nri, hostPath: {path: /var/run/nri, type: DirectoryOrCreate}}
        - {name: checkpoint, hostPath: {path: /var/lib/katalyst/qrm_advisor, type: DirectoryOrCreate}}
        - {name: kubelet, hostPath: {path: /var/lib/kubelet, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
