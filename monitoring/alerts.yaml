# Prometheus rules for the metrics of a stack's controller. docs/alerts.md says how to load them.
groups:
  - name: daskstack
    rules:
      - alert: DaskstackJobFailed
        expr: time() - daskstack_last_failed_job_timestamp_seconds < 3600
        labels: {severity: warning}
        annotations:
          summary: "A job of {{ $labels.model }} has failed{{ with $labels.schedule }}, in the schedule {{ . }}{{ end }}."
          description: "`daskstack jobs ENV` lists it, and `daskstack job show ENV ID` says why."

      - alert: DaskstackStartFailed
        expr: time() - daskstack_last_failed_start_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} could not start {{ with $labels.group }}a worker of {{ . }}{{ else }}its scheduler{{ end }}."
          description: "`daskstack check ENV {{ $labels.model }}` and `daskstack logs ENV {{ $labels.model }}` say why."

      - alert: DaskstackOutOfMemory
        expr: time() - daskstack_last_oom_kill_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.group }}A worker of {{ . }}{{ else }}The scheduler{{ end }} in {{ $labels.model }} was killed for memory."
          description: "Raise its `memory` in the stack file."

      - alert: DaskstackWorkersQueued
        expr: daskstack_queued_workers > 0 and daskstack_running_workers == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} in {{ $labels.model }} has waited 30 minutes for room in its pool."
          description: "`daskstack status ENV` shows who holds the pool. Raise its capacity, or this model's `share`."

      - alert: DaskstackWorkersNotComing
        expr: daskstack_starting_workers > 0 and daskstack_running_workers == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} in {{ $labels.model }} has waited 15 minutes for its first worker."
          description: "`daskstack status ENV` gives Kubernetes' reason."

      - alert: DaskstackJobsPending
        expr: daskstack_pending_jobs > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Jobs of {{ $labels.model }} have been waiting to start for 30 minutes."
          description: "`daskstack jobs ENV` says what they wait for."

      - alert: DaskstackSchedulerUnresponsive
        expr: daskstack_scheduler_unresponsive == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The scheduler of {{ $labels.model }} has not answered for 5 minutes."
          description: "It is restarted after 10, and its jobs lose their results."

      - alert: DaskstackCertificateExpiresSoon
        expr: daskstack_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: critical}
        annotations:
          summary: "The stack's certificates expire within 30 days."
          description: "`daskstack up ENV` renews them. Then write any outputs files again."

      - alert: DaskstackControllerAway
        expr: |
          max by (job, namespace) (max_over_time(daskstack_certificate_expiry_timestamp_seconds[2h]))
            unless max by (job, namespace) (daskstack_certificate_expiry_timestamp_seconds)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The stack's controller has given no metrics for 10 minutes."
          description: "Nothing scales or wakes without it. `daskstack logs ENV` shows its log."
