{{- if .Values.agent.enabled }}
{{- $own := .Values.agent }}
{{- $namespace := include "moorage.namespace" . }}
{{- $labels := include "moorage.labels" (list . "agent") }}
{{- if and $own.reclaim (ne $own.policy "dynamic") }}
{{- fail "agent.reclaim needs agent.policy=dynamic" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: moorage-agent
  namespace: {{ $namespace }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        # Where the runtime requires the agent (containerd.toml), the agent itself must still start.
        moorage.dev/start-without-agent: "true"
    spec:
      serviceAccountName: moorage-agent
      {{- include "moorage.placement" (list . "agent") | indent 6 }}
      hostPID: {{ $own.hostPID }} # for load-based eviction: cgroups list only threads that we can see
      securityContext:
        runAsUser: 0 # owns the runtime's socket and the cgroup files
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          {{- include "moorage.container" (list . "agent") | nindent 10 }}
          args:
            - agent
            - --listen=:9081
            - --cgroup-root=/host/cgroup
            - --logging-format=json
            {{- if ne $own.policy "dynamic" }}
            - --cpu-resource-plugin-policy={{ $own.policy }}
            {{- end }}
            {{- if $own.reclaim }}
            - --enable-reclaim
            {{- end }}
            {{- include "moorage.more" $own.extraArgs | indent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- include "moorage.more" $own.extraEnv | indent 12 }}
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
        - {name: kubelet-config, hostPath: {path: {{ quote $own.kubeletConfig }}, type: FileOrCreate}}
        - {name: kubelet-cpus, hostPath: {path: "{{ $own.kubeletDir }}/cpu_manager_state", type: File}}
        # The folder, since kubelet replaces its checkpoint whenever it gives out a device.
        - {name: kubelet-devices, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
{{- include "moorage.quota" (list "moorage-agent" $namespace $own.priorityClassName "100k") }}
{{- end }}
