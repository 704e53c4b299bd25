# Low-priority pods hold eight GPUs in total, but each shares its node with a high-priority pod;
# a high-priority pod wants eight on one node.
# Right outcome: Nothing is evicted and the eight-GPU pod waits.
# Report: https://github.com/kubernetes-sigs/kueue/issues/5243
---
apiVersion: v1
kind: Namespace
metadata: {name: ml}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: low}
value: 100
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: high}
value: 1000
---
apiVersion: v1
kind: Node
metadata: {name: gpu-a, labels: {kubernetes.io/hostname: gpu-a}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '8'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '8'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-b, labels: {kubernetes.io/hostname: gpu-b}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '8'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '8'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: serve-a, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z'}
spec: {nodeName: gpu-a, priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:00Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: serve-b, namespace: ml, creationTimestamp: '2025-01-06T08:00:01Z'}
spec: {nodeName: gpu-b, priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:01Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: filler-a, namespace: ml, creationTimestamp: '2025-01-06T08:00:02Z'}
spec: {nodeName: gpu-a, priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:02Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: filler-b, namespace: ml, creationTimestamp: '2025-01-06T08:00:03Z'}
spec: {nodeName: gpu-b, priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:03Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: whole-node, namespace: ml, creationTimestamp: '2025-01-06T09:00:04Z'}
spec: {priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
status: {phase: Pending}
