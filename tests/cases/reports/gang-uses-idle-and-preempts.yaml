# A high-priority gang needs two nodes: one is idle and the other runs a low-priority pod.
# Right outcome: The low-priority pod is evicted and both members run.
# Report: https://github.com/volcano-sh/volcano/issues/3291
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
metadata: {name: filler, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z'}
spec: {nodeName: gpu-a, priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:00Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-0
  namespace: ml
  creationTimestamp: '2025-01-06T09:00:01Z'
  labels:
    yunikorn.apache.org/app-id: train
  annotations:
    yunikorn.apache.org/task-group-name: workers
    yunikorn.apache.org/task-groups: |
      [{"name": "workers", "minMember": 2, "minResource": {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "8"}}]
    yunikorn.apache.org/schedulingPolicyParameters: gangSchedulingStyle=Hard
spec: {priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-1
  namespace: ml
  creationTimestamp: '2025-01-06T09:00:02Z'
  labels:
    yunikorn.apache.org/app-id: train
  annotations:
    yunikorn.apache.org/task-group-name: workers
    yunikorn.apache.org/task-groups: |
      [{"name": "workers", "minMember": 2, "minResource": {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "8"}}]
    yunikorn.apache.org/schedulingPolicyParameters: gangSchedulingStyle=Hard
spec: {priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
status: {phase: Pending}
