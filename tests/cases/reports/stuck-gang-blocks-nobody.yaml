# Free GPUs add up to what a gang wants, but only one node can ever hold a member; a younger pod
# needs that node.
# Right outcome: The gang stays unbound and holds nothing; the younger pod runs on gpu-a.
# Report: https://github.com/kubernetes-sigs/scheduler-plugins/issues/429
---
apiVersion: v1
kind: Namespace
metadata: {name: ml}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-a, labels: {kubernetes.io/hostname: gpu-a}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '6'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '6'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-b, labels: {kubernetes.io/hostname: gpu-b}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '3'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '3'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-c, labels: {kubernetes.io/hostname: gpu-c}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '3'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '3'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-0
  namespace: ml
  creationTimestamp: '2025-01-06T09:00:00Z'
  labels:
    yunikorn.apache.org/app-id: train
  annotations:
    yunikorn.apache.org/task-group-name: workers
    yunikorn.apache.org/task-groups: |
      [{"name": "workers", "minMember": 3, "minResource": {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "4"}}]
    yunikorn.apache.org/schedulingPolicyParameters: gangSchedulingStyle=Hard
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-1
  namespace: ml
  creationTimestamp: '2025-01-06T09:00:01Z'
  labels:
    yunikorn.apache.org/app-id: train
  annotations:
    yunikorn.apache.org/task-group-name: workers
    yunikorn.apache.org/task-groups: |
      [{"name": "workers", "minMember": 3, "minResource": {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "4"}}]
    yunikorn.apache.org/schedulingPolicyParameters: gangSchedulingStyle=Hard
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-2
  namespace: ml
  creationTimestamp: '2025-01-06T09:00:02Z'
  labels:
    yunikorn.apache.org/app-id: train
  annotations:
    yunikorn.apache.org/task-group-name: workers
    yunikorn.apache.org/task-groups: |
      [{"name": "workers", "minMember": 3, "minResource": {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "4"}}]
    yunikorn.apache.org/schedulingPolicyParameters: gangSchedulingStyle=Hard
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata: {name: notebook, namespace: ml, creationTimestamp: '2025-01-06T09:00:03Z'}
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Pending}
