# Also a rule file for a Prometheus that has no operator. Name its jobs like these groups.
groups:
  - name: moorage-scheduler
    rules:
      - alert: MoorageNobodyLeads
        expr: (sum(leader_election_master_status{job="moorage-scheduler"}) or vector(0)) < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica holds the Lease, so no pod of Moorage's is placed.
          description: Look at the replicas' logs, and at the Lease.
      - alert: MoorageViewIsStale
        expr: moorage_watch_up{job="moorage-scheduler"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The watch of {{ $labels.resource }} fails or is silent.
          description: The log says whether RBAC or the API server is the cause.
      - alert: MoorageAttemptsFail
        expr: rate(scheduler_schedule_attempts_total{job="moorage-scheduler",result="error"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Attempts to place pods end in errors.
          description: Look at the pods whose PodScheduled condition has the reason SchedulerError.
      - alert: MoorageBindsGoUnanswered
        expr: rate(moorage_ambiguous_binds_total{job="moorage-scheduler"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Bindings get no clear answer.
          description: Look at etcd, and at any proxy before the API server.
      - alert: MoorageFallsBehind
        expr: >-
          scheduler_pending_pods{job="moorage-scheduler",queue="active"} > 1000
          and on (instance) leader_election_master_status{job="moorage-scheduler"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a thousand pods wait to be tried.
          description: Look at moorage_backlog, at 429s from the API server, and for slow plugins.
      - alert: MoorageWritesFail
        expr: rate(moorage_write_failures_total{job="moorage-scheduler"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Evictions, placeholders or status writes fail.
          description: The log says whether RBAC or a webhook refuses them.
      - alert: MoorageEditWasRefused
        expr: moorage_config_last_reload_successful{job="moorage-scheduler"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The last edit of the {{ $labels.source }} was refused.
          description: The ConfigurationRefused Event says why. After a bad edit of a file, a restart would fail.
  - name: moorage-admission
    rules:
      - alert: MoorageWebhookIsUnreachable
        expr: >-
          sum(rate(apiserver_admission_webhook_rejection_count{
          name=~".+[.]admission[.]moorage[.]dev",error_type="calling_webhook_error"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The API server cannot reach the webhook, and so refuses new pods of Moorage's.
          description: Look at the webhook's replicas, and at any firewall before its port.
  - name: moorage-agent
    rules:
      - alert: MoorageAgentIsDown
        expr: up{job="moorage-agent"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent {{ $labels.pod }} is down, so new containers on its node get every CPU.
          description: Look at its log.
      - alert: MoorageAgentIsUnhealthy
        expr: moorage_agent_healthy{job="moorage-agent"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent {{ $labels.pod }} has trouble with its {{ $labels.part }}.
          description: Look at its log, and at its node's Events.
  - name: moorage-router
    rules:
      - alert: MoorageRouterHasNoEndpoints
        expr: inference_pool_ready_pods{job="moorage-router"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No model server of the pool {{ $labels.name }} is ready.
          description: Look at the pool's pods, and at the router's /debug/endpoints.
