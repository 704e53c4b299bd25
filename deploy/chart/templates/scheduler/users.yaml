{{- if .Values.scheduler.enabled -}}
# Queues trust the user that a pod names. This has the API server itself refuse a forged one, so it
# holds while the webhook is down, or not installed. docs/admission.md has the rules.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: moorage-no-forged-users
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings, replicationcontrollers]
      - apiGroups: [apps, batch]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs]
  # The webhook adds a condition here for the users whom the ConfigMaps trust.
  matchConditions:
    - name: not-a-controller
      expression: >-
        !request.userInfo.username.startsWith('system:serviceaccount:kube-system:')
        && request.userInfo.username != 'system:kube-controller-manager'
  variables:
    - name: schedulers # every name that Moorage serves
      expression: "['{{ join "', '" .Values.schedulerNames }}']"
    - name: pods # the pod or pod template, and on an update also as it was
      expression: >-
        [object, oldObject].filter(o, o != null).map(o,
          o.?spec.?jobTemplate.?spec.?template.or(o.?spec.?template).orValue(o))
    - name: ours
      expression: variables.pods.map(p, p.?spec.?schedulerName.orValue('') in variables.schedulers)
    - name: annotation
      expression: variables.pods.map(p, p.?metadata.?annotations[?'yunikorn.apache.org/user.info'].orValue(''))
    - name: label
      expression: variables.pods.map(p, p.?metadata.?labels[?'yunikorn.apache.org/username'].orValue(''))
    - name: vouchedBefore
      expression: size(variables.ours) == 2 && variables.ours[1]
    - name: quoted
      expression: >-
        ([request.userInfo.username] + request.userInfo.?groups.orValue([])).map(name,
          '"' + string(name).replace('\\', '\\\\').replace('"', '\\"') + '"')
    - name: requester # as the webhook writes it
      expression: >-
        '{"user":' + variables.quoted[0] + ',"groups":['
        + variables.quoted.join(',').substring(size(variables.quoted[0]) + 1) + ']}'
  validations:
    - reason: Forbidden
      expression: >-
        !variables.ours[0]
        || (variables.annotation[0] in ['', variables.requester]
            || variables.vouchedBefore && variables.annotation[0] == variables.annotation[1])
        && (variables.label[0] in ['', request.userInfo.username]
            || variables.vouchedBefore && variables.label[0] == variables.label[1])
      messageExpression: >-
        'user ' + request.userInfo.username + ' may not set the annotation '
        + 'yunikorn.apache.org/user.info, or the label yunikorn.apache.org/username, to another user'
    - reason: Forbidden
      expression: >-
        request.kind.kind != 'Pod' || !variables.vouchedBefore
        || variables.annotation[0] == variables.annotation[1] && variables.label[0] == variables.label[1]
      message: the user of a pod cannot be changed
    - reason: Forbidden # the server copies a Binding's annotations to its pod
      expression: request.kind.kind != 'Binding' || variables.annotation[0] + variables.label[0] == ''
      message: the user of a pod cannot be changed by a Binding
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: moorage-no-forged-users
spec:
  policyName: moorage-no-forged-users
  validationActions: [Deny]
{{- end }}
