gang-half-fits:
  placed:
    ml/resident: [gpu-a]
  pending: [ml/train-0, ml/train-1]
  evicted: []
stuck-gang-blocks-nobody:
  placed:
    ml/notebook: [gpu-a]
  pending: [ml/train-0, ml/train-1, ml/train-2]
  evicted: []
gang-uses-idle-and-preempts:
  placed:
    ml/train-0: [gpu-a, gpu-b]
    ml/train-1: [gpu-a, gpu-b]
  pending: []
  evicted: [ml/filler]
scattered-victims-stay:
  placed:
    ml/serve-a: [gpu-a]
    ml/serve-b: [gpu-b]
    ml/filler-a: [gpu-a]
    ml/filler-b: [gpu-b]
  pending: [ml/whole-node]
  evicted: []
budget-tie-picks-cheaper-node:
  placed:
    ml/serve: [gpu-a]
    ml/cache: [gpu-a]
    ml/hotfix: [gpu-b]
  pending: []
  evicted: [ml/index]
preempt-for-pod-slot:
  placed:
    ml/keep-0: [cpu-a]
    ml/keep-1: [cpu-a]
    ml/api: [cpu-a]
  pending: []
  evicted: [ml/filler]
spread-and-tainted-node:
  placed:
    ml/honor-0: [cpu-a]
    ml/honor-1: [cpu-a]
    ml/honor-2: [cpu-b]
    ml/default-0: [cpu-a]
    ml/default-1: [cpu-b]
    ml/honor-3: [cpu-b]
  pending: [ml/default-2]
  evicted: []
sidecar-counts-toward-size:
  placed:
    ml/with-init: [cpu-a]
  pending: [ml/with-sidecar]
  evicted: []
parent-queue-cap:
  placed:
    ml/vision-0: [gpu-a]
    ml/product-0: [gpu-a]
  pending: [ml/speech-0]
  evicted: []
reclaim-to-guarantee:
  placed:
    ml/borrow-2: [gpu-b]
    ml/borrow-3: [gpu-b]
    ml/owner-0: [gpu-a]
    ml/owner-1: [gpu-a]
  pending: [ml/backlog-0, ml/backlog-1]
  evicted: [ml/borrow-0, ml/borrow-1]
dynamic-mig-partitions:
  placed: {ml/half-0: [gpu-a], ml/half-1: [gpu-a]}
  pending: [ml/whole]
  evicted: []
gpu-limit-served-by-a-device-class:
  placed: {ml/job-0: [gpu-a]}
  pending: [ml/job-1]
  evicted: []
