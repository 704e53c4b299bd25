apiVersion: v2
name: moorage
description: "One scheduler for a shared Kubernetes cluster: queues, gangs, nodes, CPUs and LLM requests"
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for ValidatingAdmissionPolicy
keywords: [scheduler, gang-scheduling, gpu]
