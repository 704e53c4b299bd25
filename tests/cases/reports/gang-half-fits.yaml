# A gang needs two whole nodes, but a pod of equal priority occupies one of the two.
# Right outcome: Neither member is bound and nothing is evicted.
# Report: https://github.com/kubernetes-sigs/scheduler-plugins/issues/930
---
apiVersion: v1
kind: Namespace
metadata: {name: ml}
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
metadata: {name: resident, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z'}
spec: {nodeName: gpu-a, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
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
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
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
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
status: {phase: Pending}
