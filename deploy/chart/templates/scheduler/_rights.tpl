{{/*
All the scheduler's rights. The shadow gets those called `read`.
After an edit, run `make manifests`. The tests compare these with what `moorage check` asks for.
*/}}

{{- define "moorage.rights.read" -}}
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [namespaces, nodes, replicationcontrollers, services]
  verbs: [list, watch]
# Extenders with no cache of their own are sent whole nodes.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
- apiGroups: [apps]
  resources: [deployments, replicasets, statefulsets]
  verbs: [list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
- apiGroups: [scheduling.k8s.io]
  resources: [compositepodgroups, podgroups, priorityclasses, workloads]
  verbs: [list, watch]
- apiGroups: [scheduling.run.ai, scheduling.sigs.k8s.io, scheduling.volcano.sh, scheduling.x-k8s.io]
  resources: [podgroups]
  verbs: [list, watch]
- apiGroups: [kai.scheduler, kueue.x-k8s.io]
  resources: [topologies]
  verbs: [list, watch]
- apiGroups: [topology.volcano.sh]
  resources: [hypernodes]
  verbs: [list, watch]
# Workloads say which pods start together, and whether a PodGroup with no pods yet is ours.
- apiGroups: [batch, batch.volcano.sh]
  resources: [jobs]
  verbs: [get, list, watch]
- apiGroups: [kubeflow.org]
  resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
  verbs: [get, list, watch]
- apiGroups: [trainer.kubeflow.org]
  resources: [trainjobs]
  verbs: [get, list, watch]
- apiGroups: [jobset.x-k8s.io]
  resources: [jobsets]
  verbs: [get, list, watch]
- apiGroups: [leaderworkerset.x-k8s.io]
  resources: [leaderworkersets]
  verbs: [get, list, watch]
- apiGroups: [ray.io]
  resources: [rayclusters]
  verbs: [get, list, watch]
- apiGroups: [ray.io]
  resources: [rayjobs]
  verbs: [get]
- apiGroups: [sparkoperator.k8s.io]
  resources: [sparkapplications]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [persistentvolumeclaims, persistentvolumes]
  verbs: [list, watch]
- apiGroups: [storage.k8s.io]
  resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses, devicetaintrules, resourceclaims, resourceslices]
  verbs: [list, watch]
# Other projects' queues, and the configuration that says what Volcano's mean.
- apiGroups: [scheduling.run.ai, scheduling.volcano.sh]
  resources: [queues]
  verbs: [list, watch]
- apiGroups: [kueue.x-k8s.io]
  resources: [clusterqueues, cohorts, localqueues, resourceflavors, workloadpriorityclasses, workloads]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [volcano-scheduler-configmap]
  verbs: [list, watch]
- apiGroups: [topology.node.k8s.io]
  resources: [noderesourcetopologies]
  verbs: [list, watch]
# To check the callers of its HTTPS port. Reviews store nothing.
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
{{- end }}

{{- define "moorage.rights.readInNamespace" -}}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [yunikorn-configs, yunikorn-defaults]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [moorage-last-valid-queues, moorage-usage]
  verbs: [get]
{{- end }}

{{- define "moorage.rights.write" -}}
- apiGroups: [""]
  resources: [pods/binding]
  verbs: [create]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [delete]
{{- if .Values.scheduler.placeholders }}
# Only for the placeholders of task groups.
- apiGroups: [""]
  resources: [pods]
  verbs: [create]
{{- end }}
- apiGroups: [""]
  resources: [persistentvolumeclaims, persistentvolumes]
  verbs: [get, patch]
# It makes a claim for a pod that asks for a DeviceClass's extended resource.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [create, delete, get, patch]
# From Kubernetes 1.36, writing an allocation takes `binding` too.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/binding, resourceclaims/status]
  verbs: [patch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
- apiGroups: [scheduling.k8s.io, scheduling.run.ai, scheduling.sigs.k8s.io, scheduling.volcano.sh, scheduling.x-k8s.io]
  resources: [podgroups/status]
  verbs: [patch]
- apiGroups: [scheduling.k8s.io]
  resources: [compositepodgroups/status]
  verbs: [patch]
# These have no status subresource.
- apiGroups: [scheduling.sigs.k8s.io, scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [patch]
# In kube-system, `moorage.NAME` for each scheduler name served, so that no two copies both lead.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames:
    {{- range .Values.schedulerNames }}
    - moorage.{{ . }}
    {{- end }}
  verbs: [create, get, list, update, watch]
{{- end }}

{{- define "moorage.rights.writeInNamespace" -}}
# Not by name, since the configuration may give the Lease any.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, get, list, update, watch]
# Its copy of the queues, and their past usage. A name restricts `create` only by server-side apply.
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [moorage-last-valid-queues]
  verbs: [create, patch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [moorage-usage]
  verbs: [create, patch, update]
{{- end }}
