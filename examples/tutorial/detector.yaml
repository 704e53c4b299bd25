apiVersion: batch/v1
kind: Job
metadata:
  name: detector
  annotations: {moorage.dev/min-member: all}
spec:
  parallelism: 2
  completions: 2
  podFailurePolicy:  # an eviction is no failure of the job
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels: {yunikorn.apache.org/queue: root.vision}
    spec:
      schedulerName: moorage
      activeDeadlineSeconds: 7200
      restartPolicy: Never
      containers:
        - name: main
          image: trainer
          resources: {limits: {nvidia.com/gpu: 8}}
