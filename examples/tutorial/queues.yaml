partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: vision
            resources: {guaranteed: {nvidia.com/gpu: 16}}
          - name: speech
            resources: {guaranteed: {nvidia.com/gpu: 16}}
            properties: {preemption.delay: 5s}
