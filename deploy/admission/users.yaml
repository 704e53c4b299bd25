# Rendered from deploy/chart by `make manifests`.
# A pod with no user would escape its submitter's limits. The webhook gives each one a user, and
# this refuses those that it missed, as before it has first started.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: moorage-no-missing-users
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [moorage, kube-system]}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
      - apiGroups: ["", apps, batch]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources:
          [replicationcontrollers, deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs]
  # The webhook adds a condition here for the users whom the ConfigMaps trust.
  matchConditions:
    - name: not-a-controller
      expression: >-
        !request.userInfo.username.startsWith('system:serviceaccount:kube-system:')
        && request.userInfo.username != 'system:kube-controller-manager'
  variables:
    - name: schedulers # every name that Moorage serves
      expression: "['moorage']"
    - name: missing # for the pod or pod template, and on an update also as it was
      expression: >-
        [object, oldObject].filter(o, o != null)
          .map(o, o.?spec.?jobTemplate.?spec.?template.or(o.?spec.?template).orValue(o))
          .map(p, p.?spec.?schedulerName.orValue('') in variables.schedulers
            && p.?metadata.?annotations[?'yunikorn.apache.org/user.info'].orValue('') == '')
  validations:
    # Whoever may bind any pod, as the scheduler may its placeholders, is past all limits anyway.
    - reason: Forbidden
      expression: >-
        !variables.missing[0] || size(variables.missing) == 2 && variables.missing[1]
        || authorizer.group('').resource('pods').subresource('binding').check('create').allowed()
      message: >-
        the webhook moorage-admission has not vouched for this pod's user; try again once it is running
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: moorage-no-missing-users
spec:
  policyName: moorage-no-missing-users
  validationActions: [Deny]
