# On a 4-CPU node, two pods each have a 3-CPU main container and a 2-CPU init container; in the
# older pod that init container is a native sidecar.
# Right outcome: The sidecar pod needs 5 CPUs and waits; the other needs 3 and runs.
# Report: https://github.com/apache/yunikorn-k8shim/pull/801
---
apiVersion: v1
kind: Namespace
metadata: {name: ml}
---
apiVersion: v1
kind: Node
metadata: {name: cpu-a, labels: {kubernetes.io/hostname: cpu-a}}
status: {capacity: {cpu: '4', memory: 256Gi, pods: '110'}, allocatable: {cpu: '4', memory: 256Gi, pods: '110'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: with-sidecar, namespace: ml, creationTimestamp: '2025-01-06T09:00:00Z'}
spec: {initContainers: [{name: proxy, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '2', memory: 1Gi}}, restartPolicy: Always}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '3', memory: 1Gi}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata: {name: with-init, namespace: ml, creationTimestamp: '2025-01-06T09:00:01Z'}
spec: {initContainers: [{name: download, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '2', memory: 1Gi}}}], containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '3', memory: 1Gi}}}]}
status: {phase: Pending}
