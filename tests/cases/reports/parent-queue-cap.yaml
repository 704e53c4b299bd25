# One child queue has used up its parent's maximum; its sibling and an unrelated queue each
# submit a pod while the node has room for both.
# Right outcome: The sibling's pod waits and the unrelated pod runs.
# Report: https://github.com/volcano-sh/volcano/issues/4118
---
apiVersion: v1
kind: Namespace
metadata: {name: ml}
---
apiVersion: v1
kind: Namespace
metadata: {name: yunikorn}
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
        - name: research
          resources:
            max:
              nvidia.com/gpu: '4'
          parent: true
          queues:
          - name: vision
          - name: speech
        - name: product
---
apiVersion: v1
kind: Node
metadata: {name: gpu-a, labels: {kubernetes.io/hostname: gpu-a}}
status: {capacity: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '8'}, allocatable: {cpu: '64', memory: 256Gi, pods: '110', nvidia.com/gpu: '8'}, conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: vision-0, namespace: ml, creationTimestamp: '2025-01-06T08:00:00Z', labels: {yunikorn.apache.org/queue: root.research.vision, yunikorn.apache.org/app-id: vision-0}}
spec: {nodeName: gpu-a, containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '4'}, limits: {nvidia.com/gpu: '4'}}}]}
status: {phase: Running, startTime: '2025-01-06T08:00:00Z', conditions: [{type: Ready, status: 'True'}]}
---
apiVersion: v1
kind: Pod
metadata: {name: speech-0, namespace: ml, creationTimestamp: '2025-01-06T09:00:01Z', labels: {yunikorn.apache.org/queue: root.research.speech, yunikorn.apache.org/app-id: speech-0}}
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '2'}, limits: {nvidia.com/gpu: '2'}}}]}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata: {name: product-0, namespace: ml, creationTimestamp: '2025-01-06T09:00:02Z', labels: {yunikorn.apache.org/queue: root.product, yunikorn.apache.org/app-id: product-0}}
spec: {containers: [{name: main, image: 'registry.k8s.io/pause:3.10', resources: {requests: {cpu: '1', memory: 1Gi, nvidia.com/gpu: '2'}, limits: {nvidia.com/gpu: '2'}}}]}
status: {phase: Pending}
