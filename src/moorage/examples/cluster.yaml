# A small GPU cluster that two teams share, and the work that has just been submitted to it.
#
#   moorage plan cluster.yaml        what would start, wait or be evicted
#   moorage explain cluster.yaml     why, and what would start the pods that wait

# Queues. Each team is guaranteed part of the 28 GPUs, and may borrow up to its maximum.
apiVersion: v1
kind: ConfigMap
metadata: {name: yunikorn-configs, namespace: moorage}
data:
  queues.yaml: |
    partitions:
    - name: default
      placementrules:
      - {name: tag, value: namespace, create: true}
      queues:
      - name: root
        submitacl: "*"
        queues:
        - name: research
          resources:
            guaranteed: {nvidia.com/gpu: 16}
            max: {nvidia.com/gpu: 24}
        - name: serving
          resources:
            guaranteed: {nvidia.com/gpu: 8}
            max: {nvidia.com/gpu: 12}
        - name: analytics
          resources:
            max: {vcore: 24, nvidia.com/gpu: 8}
---
# Nodes: three with eight A100s, one with four L4s, and two without GPUs.
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Node
  metadata:
    name: a100-1
    labels: {kubernetes.io/hostname: a100-1, topology.kubernetes.io/zone: west-a, gpu: a100}
  spec: &gpus-only
    taints: [{key: nvidia.com/gpu, effect: NoSchedule}]
  status: &a100
    allocatable: {cpu: 96, memory: 1Ti, nvidia.com/gpu: 8, pods: 110}
- apiVersion: v1
  kind: Node
  metadata:
    name: a100-2
    labels: {kubernetes.io/hostname: a100-2, topology.kubernetes.io/zone: west-a, gpu: a100}
  spec: *gpus-only
  status: *a100
- apiVersion: v1
  kind: Node
  metadata:
    name: a100-3
    labels: {kubernetes.io/hostname: a100-3, topology.kubernetes.io/zone: west-b, gpu: a100}
  spec: *gpus-only
  status: *a100
- apiVersion: v1
  kind: Node
  metadata:
    name: l4-1
    labels: {kubernetes.io/hostname: l4-1, topology.kubernetes.io/zone: west-b, gpu: l4}
  spec: *gpus-only
  status:
    allocatable: {cpu: 48, memory: 192Gi, nvidia.com/gpu: 4, pods: 110}
- apiVersion: v1
  kind: Node
  metadata:
    name: cpu-1
    labels: {kubernetes.io/hostname: cpu-1, topology.kubernetes.io/zone: west-a}
  status: &cpu
    allocatable: {cpu: 32, memory: 128Gi, pods: 110}
- apiVersion: v1
  kind: Node
  metadata:
    name: cpu-2
    labels: {kubernetes.io/hostname: cpu-2, topology.kubernetes.io/zone: west-b}
  status: *cpu
---
# Running: a model server, and a job on GPUs that its queue has only borrowed.
apiVersion: v1
kind: Pod
metadata: {name: chat-70b, namespace: serving, creationTimestamp: "2025-01-06T07:00:00Z"}
spec:
  nodeName: a100-1
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  containers:
  - name: server
    image: vllm/vllm-openai:v0.11.0
    resources: {limits: {cpu: 32, memory: 400Gi, nvidia.com/gpu: 8}}
status: {phase: Running, startTime: "2025-01-06T07:00:00Z"}
---
apiVersion: v1
kind: Pod
metadata: {name: embed-backfill, namespace: analytics, creationTimestamp: "2025-01-06T08:00:00Z"}
spec:
  nodeName: a100-2
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  containers:
  - name: main
    image: registry.example/embed:3
    resources: {limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 4}}
status: {phase: Running, startTime: "2025-01-06T08:00:00Z"}
---
# A training job whose two workers start together or not at all. It needs two whole nodes, which
# its queue is guaranteed.
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata: {name: pretrain, namespace: research}
spec: {minMember: 2}
---
apiVersion: batch/v1
kind: Job
metadata: {name: pretrain, namespace: research}
spec:
  parallelism: 2
  completions: 2
  completionMode: Indexed
  template:
    metadata:
      labels: {scheduling.x-k8s.io/pod-group: pretrain, applicationId: pretrain}
    spec:
      restartPolicy: Never
      nodeSelector: {gpu: a100}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
      - name: worker
        image: registry.example/trainer:12
        resources: {limits: {cpu: 64, memory: 768Gi, nvidia.com/gpu: 8}}
---
# Small model servers on the L4s, and their gateway, spread over the zones.
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat-8b, namespace: serving}
spec:
  replicas: 3
  selector: {matchLabels: {app: chat-8b}}
  template:
    metadata: {labels: {app: chat-8b}}
    spec:
      nodeSelector: {gpu: l4}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
      - name: server
        image: vllm/vllm-openai:v0.11.0
        resources: {limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway, namespace: serving}
spec:
  replicas: 2
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: topology.kubernetes.io/zone
        whenUnsatisfiable: DoNotSchedule
        labelSelector: {matchLabels: {app: gateway}}
      containers:
      - name: envoy
        image: envoyproxy/envoy:v1.35.0
        resources: {requests: {cpu: 2, memory: 2Gi}}
---
# A batch job that asks for more CPU than its queue's maximum.
apiVersion: batch/v1
kind: Job
metadata: {name: nightly-etl, namespace: analytics}
spec:
  parallelism: 3
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: registry.example/etl:7
        resources: {requests: {cpu: 10, memory: 32Gi}}
---
# A notebook whose author forgot that GPU nodes are tainted.
apiVersion: v1
kind: Pod
metadata: {name: notebook, namespace: research}
spec:
  nodeSelector: {gpu: l4}
  containers:
  - name: jupyter
    image: quay.io/jupyter/pytorch-notebook:cuda12-latest
    resources: {limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}}
