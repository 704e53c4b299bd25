# With no values: two scheduler replicas and the webhook, for pods that say `schedulerName: moorage`.
# `auto` stands for true or false, by the rule beside it.

image:
  repository: registry.example.com/moorage # where you pushed it; none is published
  tag: "" # the chart's appVersion unless given
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# The names to serve, such as [moorage, yunikorn, volcano]. The first also names the Lease.
schedulerNames: [moorage]

# A queues.yaml, as text (--set-file queues=queues.yaml) or as a map. It becomes the ConfigMap
# yunikorn-configs; leave it empty to keep that one yourself.
queues: ""
# Other keys of YuniKorn's ConfigMaps, such as admissionController.accessControl.externalUsers.
# They become yunikorn-defaults. Either ConfigMap turns queues on.
settings: {}
# A KubeSchedulerConfiguration, as text or as a map. Edits are reloaded.
config: ""
# Python policy files, by name without `.py`: --set-file policies.prefer_ssd=prefer_ssd.py.
# An edit restarts the scheduler, one replica at a time.
policies: {}

history:
  secretName: "" # turns it on: a Secret that holds the database's URL
  secretKey: url

scheduler:
  enabled: true
  replicas: 2 # a leader and a standby
  placeholders: true # the right to create pods, which only task groups need
  users: [] # who else gets its rights, such as system:kube-scheduler for a static pod
  extraRules: [] # RBAC rules for what your policies read or write
  extraArgs: []
  extraEnv: []
  priorityClassName: system-cluster-critical
  # No CPU limit: a throttled leader could miss renewing its Lease.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

# Judges another scheduler's decisions with the queues, config and policies above. It may only read.
shadow:
  enabled: false
  schedulerNames: [default-scheduler]
  extraRules: []
  extraArgs: []
  extraEnv: []
  priorityClassName: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

admission:
  enabled: auto # with the scheduler
  replicas: 2
  allPods: false # send Moorage every new pod, except in kube-system and its own namespace
  port: 10250 # a private GKE cluster lets its API server reach only this and 443
  extraArgs: []
  extraEnv: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

agent:
  enabled: false
  policy: dynamic # or native, for kubelet's static policy
  reclaim: false # offer idle CPU and memory to batch pods, and evict those when it runs short
  hostPID: false # load-based eviction needs it: cgroups list only the threads that we can see
  kubeletDir: /var/lib/kubelet
  kubeletConfig: /var/lib/kubelet/config.yaml # what kubelet's --config names
  topologyDefinition: auto # unless the cluster has NodeResourceTopology already
  extraRules: []
  extraArgs: []
  extraEnv: []
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 256Mi}
  # Nodes opt in, since it needs NRI and changes the CPUs of running containers.
  nodeSelector: {moorage.dev/agent: "true"}
  tolerations:
    - {operator: Exists}

router:
  enabled: false
  pool: "" # the InferencePool whose endpointPickerRef names the Service below
  namespace: "" # the pool's, where the router runs too; the release's unless given
  name: moorage-router # of the Service and all else. Give each pool a release, and a name of its own
  replicas: 1
  stateSecretName: "" # a Secret whose `url` is the redis:// that replicas share
  config: "" # an EndpointPickerConfig, as text or as a map
  policies: {}
  extraRules: []
  extraArgs: []
  extraEnv: []
  priorityClassName: ""
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# PodMonitors, alerts and a Grafana dashboard.
monitoring:
  enabled: auto # if the cluster has the Prometheus operator's kinds
  labels: {} # those that your Prometheus selects by, such as {release: kube-prometheus-stack}
