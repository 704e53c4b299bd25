# A queue with no guarantee holds every GPU and has an older backlog; a queue guaranteed two
# GPUs asks for two. Two running pods outrank the newcomers and two do not.
# Right outcome: The two low-priority borrowers are evicted and their GPUs go to the guaranteed
# queue, not to the backlog.
# Report: https://github.com/apache/yunikorn-core/pull/759
---
apiVersion: v1
kind: Namespace
metadata: {name: ml}
---
apiVersion: v1
kind: Namespace
metadata: {name: yunikorn}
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
kind: ConfigMap
metadata: {name: yunikorn-configs, namespace: yunikorn}
data:
  queues.yaml: |
    partitions:
    - name: default
      placementrules:
      - name: provided
        create: false
      queues:
      - name: root
        submitacl: '*'
        queues:
        - name: owner
          resources:
            guaranteed:
              nvidia.com/gpu: '2'
            max:
              nvidia.com/gpu: '4'
          properties:
            preemption.delay: 1s
        - name: borrower
          resources:
            max:
              nvidia.com/gpu: '4'
---
apiVersion: v1
kind: Node
metadata: {name: gpu-a, labels: {kubernetes.io/hostname: gpu-a}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '2'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '2'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-b, labels: {kubernetes.io/hostname: gpu-b}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '2'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '2'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: borrow-0, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z', labels: {yunikorn.apache.org/queue: root.borrower, yunikorn.apache.org/app-id: borrow-0}}
spec: {nodeName: gpu-a, priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:00Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: borrow-1, namespace: ml, creationTimestamp: '2025-01-06T08:00:01Z', labels: {yunikorn.apache.org/queue: root.borrower, yunikorn.apache.org/app-id: borrow-1}}
spec: {nodeName: gpu-a, priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:01Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: borrow-2, namespace: ml, creationTimestamp: '2025-01-06T08:00:02Z', labels: {yunikorn.apache.org/queue: root.borrower, yunikorn.apache.org/app-id: borrow-2}}
spec: {nodeName: gpu-b, priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:02Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: borrow-3, namespace: ml, creationTimestamp: '2025-01-06T08:00:03Z', labels: {yunikorn.apache.org/queue: root.borrower, yunikorn.apache.org/app-id: borrow-3}}
spec: {nodeName: gpu-b, priorityClassName: high, priority: 1000, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:03Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: backlog-0, namespace: ml, creationTimestamp: '2025-01-06T09:00:04Z', labels: {yunikorn.apache.org/queue: root.borrower, yunikorn.apache.org/app-id: backlog-0}}
spec: {priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata: {name: backlog-1, namespace: ml, creationTimestamp: '2025-01-06T09:00:05Z', labels: {yunikorn.apache.org/queue: root.borrower, yunikorn.apache.org/app-id: backlog-1}}
spec: {priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata: {name: owner-0, namespace: ml, creationTimestamp: '2025-01-06T09:00:06Z', labels: {yunikorn.apache.org/queue: root.owner, yunikorn.apache.org/app-id: owner-0}}
spec: {priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata: {name: owner-1, namespace: ml, creationTimestamp: '2025-01-06T09:00:07Z', labels: {yunikorn.apache.org/queue: root.owner, yunikorn.apache.org/app-id: owner-1}}
spec: {priorityClassName: low, priority: 100, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '1'}, limits: {nvidia.com/gpu: '1'}}}]}
status: {phase: Pending}
