partitions:
  - name: default
    placementrules:
      - name: provided
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: research
            resources:
              max: {nvidia.com/gpu: 32}
          - name: product
            resources:
              guaranteed: {nvidia.com/gpu: 8}
