# Two apps spread over hosts while one empty node carries a taint they do not tolerate; only one
# app sets nodeTaintsPolicy to Honor.
# Right outcome: That app gains a replica on its emptier node; the other app's replica waits, as
# the API default requires.
# Report: https://github.com/kubernetes/kubernetes/issues/107464
---
apiVersion: v1
kind: Namespace
metadata: {name: ml}
---
apiVersion: v1
kind: Node
metadata: {name: cpu-a, labels: {kubernetes.io/hostname: cpu-a}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Node
metadata: {name: cpu-b, labels: {kubernetes.io/hostname: cpu-b}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Node
metadata: {name: reserved, labels: {kubernetes.io/hostname: reserved}}
spec: {taints: [{key: example.com/reserved, value: 'true', effect: NoSchedule}]}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: honor-0, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z', labels: {app: honor}}
spec: {nodeName: cpu-a, topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: honor}}, nodeTaintsPolicy: Honor}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:00Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: honor-1, namespace: ml, creationTimestamp: '2025-01-06T08:00:01Z', labels: {app: honor}}
spec: {nodeName: cpu-a, topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: honor}}, nodeTaintsPolicy: Honor}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:01Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: honor-2, namespace: ml, creationTimestamp: '2025-01-06T08:00:02Z', labels: {app: honor}}
spec: {nodeName: cpu-b, topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: honor}}, nodeTaintsPolicy: Honor}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:02Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: default-0, namespace: ml, creationTimestamp: '2025-01-06T08:00:03Z', labels: {app: default}}
spec: {nodeName: cpu-a, topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: default}}}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:03Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: default-1, namespace: ml, creationTimestamp: '2025-01-06T08:00:04Z', labels: {app: default}}
spec: {nodeName: cpu-b, topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: default}}}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:04Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: honor-3, namespace: ml, creationTimestamp: '2025-01-06T09:00:05Z', labels: {app: honor}}
spec: {topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: honor}}, nodeTaintsPolicy: Honor}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata: {name: default-2, namespace: ml, creationTimestamp: '2025-01-06T09:00:06Z', labels: {app: default}}
spec: {topologySpreadConstraints: [{maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: default}}}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi}}}]}
status: {phase: Pending}
