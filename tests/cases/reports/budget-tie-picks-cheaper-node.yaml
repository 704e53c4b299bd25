# Clearing either node breaks one disruption budget; gpu-a would lose a high and a low pod,
# gpu-b a single medium pod.
# Right outcome: Only the medium pod is evicted and the urgent pod runs on gpu-b.
# Report: https://github.com/kubernetes/kubernetes/pull/128307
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
metadata: {name: medium}
value: 500
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: high}
value: 1000
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: urgent}
value: 2000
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
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: cache, namespace: ml}
spec: {minAvailable: 1, selector: {matchLabels: {app: cache}}}
status: {currentHealthy: 1, desiredHealthy: 1, disruptionsAllowed: 0, expectedPods: 1}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: index, namespace: ml}
spec: {minAvailable: 1, selector: {matchLabels: {app: index}}}
status: {currentHealthy: 1, desiredHealthy: 1, disruptionsAllowed: 0, expectedPods: 1}
---
apiVersion: v1
kind: Pod
metadata: {name: serve, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z'}
spec: {nodeName: gpu-a, priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:00Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: cache, namespace: ml, creationTimestamp: '2025-01-06T08:00:01Z', labels: {app: cache}}
spec: {nodeName: gpu-a, priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:01Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: index, namespace: ml, creationTimestamp: '2025-01-06T08:00:02Z', labels: {app: index}}
spec: {nodeName: gpu-b, priorityClassName: medium, priority: 500, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:02Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: hotfix, namespace: ml, creationTimestamp: '2025-01-06T09:00:03Z'}
spec: {priorityClassName: urgent, priority: 2000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '8'}, limits: {nvidia.com/gpu: '8'}}}]}
status: {phase: Pending}
