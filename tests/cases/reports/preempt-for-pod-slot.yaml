# A node has spare CPU and memory but has reached its pod count when a high-priority pod
# arrives.
# Right outcome: Exactly one pod, the lowest in priority, is evicted.
# Report: https://github.com/volcano-sh/volcano/issues/3079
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
apiVersion: v1
kind: Node
metadata: {name: cpu-a, labels: {kubernetes.io/hostname: cpu-a}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '3'}, allocatable: {cpu: '64', memory: 256Gi, pods: '3'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: keep-0, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z'}
spec: {nodeName: cpu-a, priorityClassName: medium, priority: 500, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:00Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: filler, namespace: ml, creationTimestamp: '2025-01-06T08:00:01Z'}
spec: {nodeName: cpu-a, priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:01Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: keep-1, namespace: ml, creationTimestamp: '2025-01-06T08:00:02Z'}
spec: {nodeName: cpu-a, priorityClassName: medium, priority: 500, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:02Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: api, namespace: ml, creationTimestamp: '2025-01-06T09:00:03Z'}
spec: {priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Pending}
