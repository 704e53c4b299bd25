apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: moorage-agent
spec:
  template:
    metadata:
      annotations:
        # Where the runtime requires the agent (containerd.toml), the agent itself must still start.
        moorage.dev/start-without-agent: "true"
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
            - {name: cgroup, mountPath: /host/cgroup}
            # Not kubelet's whole folder, which holds every pod's Secrets.
            - {name: kubelet-config, mountPath: /var/lib/kubelet/config.yaml, readOnly: true}
            - {name: kubelet-cpus, mountPath: /var/lib/kubelet/cpu_manager_state, readOnly: true}
            - {name: kubelet-devices, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
      # For load-based eviction, also set hostPID: cgroups list only threads that we can see.
      volumes:
        # The folder, not the socket, which the runtime makes anew each time it starts.
        - {name: nri, hostPath: {path: /var/run/nri, type: DirectoryOrCreate}}
        - {name: checkpoint, hostPath: {path: /var/lib/katalyst/qrm_advisor, type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # Change this path if kubelet's --config names another file.
        - {name: kubelet-config, hostPath: {path: /var/lib/kubelet/config.yaml, type: FileOrCreate}}
        - {name: kubelet-cpus, hostPath: {path: /var/lib/kubelet/cpu_manager_state, type: File}}
        # The folder, since kubelet replaces its checkpoint whenever it gives out a device.
        - {name: kubelet-devices, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
