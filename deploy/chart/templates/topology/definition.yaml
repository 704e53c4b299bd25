{{- $missing := not (.Capabilities.APIVersions.Has "topology.node.k8s.io/v1alpha2") }}
{{- if and .Values.agent.enabled (include "moorage.on" (list .Values.agent.topologyDefinition $missing)) -}}
# What the agent publishes. Leave this out if another project has already defined it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: noderesourcetopologies.topology.node.k8s.io
  annotations:
    api-approved.kubernetes.io: unapproved, a schemaless stand-in for the upstream definition
    helm.sh/resource-policy: keep # other programs may come to use it
spec:
  group: topology.node.k8s.io
  scope: Cluster
  names: {kind: NodeResourceTopology, plural: noderesourcetopologies}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
