# A plain Prometheus rule file, which the chart also wraps as a PrometheusRule.
# Every API replica reports the same values, so replicas are aggregated with max and never summed.
groups:
  - name: duplex-arena
    rules:
      - alert: ArenaDown
        expr: |
          (max by (job) (last_over_time(arena_build_info[6h])) unless max by (job) (arena_build_info))
          or on () absent(arena_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server replica responds to Prometheus scrapes.
          runbook: Read the target's last error in Prometheus. HTTP 401 means that the token is wrong, and 503 that the database is unavailable. Otherwise, restart the server.

      - alert: ArenaMetricsWithheld
        expr: max by (job) (arena_metrics_withheld) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus sees only the public rounds' queue, so the other alerts cannot fire.
          runbook: Give the scrape job the server's ARENA_METRICS_TOKEN, or an ops user's token.

      - alert: ArenaNoWorker
        expr: max by (job) (arena_workers{state="ready"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker can run images, so all submissions are waiting.
          runbook: Run `arena jobs` for each worker's reason, then `arena doctor` where that worker runs.

      - alert: ArenaWorkerBlocked
        expr: |
          max by (job) (arena_workers{state="blocked"}) > 0
          and max by (job) (arena_workers{state="ready"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A worker cannot run images, and its GPUs are idle.
          runbook: Run `arena jobs` to see which worker is blocked and why. The usual cause is its Docker engine or its disk.

      - alert: ArenaQueueStalled
        expr: |
          max by (job) (arena_queue_age_seconds{kind=~"smoke|shard"}) > 900
          and max by (job) (arena_gpu_slots_in_use) == 0
          and max by (job) (arena_workers{state="ready"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Submissions are waiting, and no slot is in use.
          runbook: Run `arena status ID` on a waiting submission to see the reason, such as a dataset that failed validation.

      - alert: ArenaBacklogLong
        expr: max by (job) (arena_backlog_seconds) / (max by (job) (arena_gpu_slots) > 0) > 24 * 3600
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The queue holds more than a day of work for the current slots.
          runbook: Add GPUs or lower the round's quota, and tell the organisers when results will be ready.

      - alert: ArenaRunsFailing
        expr: max by (job) (arena_runs{state="failed"} - min_over_time(arena_runs{state="failed"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A submission failed because of a platform error in the last hour.
          runbook: Read the failed job's error in `arena jobs`, fix the cause, and have an organiser run `arena entry rerun ID`.

      - alert: ArenaPlatformFaults
        expr: max by (job, cause) (increase(arena_faults_total{owner="platform"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Jobs are retried repeatedly because of the platform error {{ $labels.cause }}.
          runbook: Read the jobs' last errors in `arena jobs`. If they share a worker or a node, take it out of service. For `unschedulable`, run `arena doctor` and read the result of its `room` check, which reports cluster capacity.

      - alert: ArenaSessionsReplayed
        expr: |
          max by (job) (increase(arena_sessions_total{outcome="replayed"}[15m])) > 5
          and max by (job) (increase(arena_sessions_total{outcome="replayed"}[15m]))
            > 0.05 * sum by (job) (max by (job, outcome) (increase(arena_sessions_total[15m])))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of sessions are discarded and replayed because the simulator sends frames late.
          runbook: Scores are not affected. Run `arena doctor` on the worker, free a CPU core, or lower the round's sessions_per_container.

      - alert: ArenaJudgeFailing
        expr: |
          sum by (job, service) (max by (job, service, outcome) (rate(arena_judge_requests_total{outcome!~"ok|rate_limited"}[15m])))
          > 0.2 * sum by (job, service) (max by (job, service, outcome) (rate(arena_judge_requests_total[15m])))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 20% of requests to the {{ $labels.service }} fail.
          runbook: Run `arena doctor` with the worker's environment. The outcome `denied` means a wrong API key, exhausted credit or a wrong model name.

      - alert: ArenaJudgeSlow
        expr: histogram_quantile(0.95, max by (job, service, le) (rate(arena_judge_latency_seconds_bucket[15m]))) > 120
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} takes over 2 minutes at p95, and requests time out after 5 minutes.
          runbook: Give the model's server more capacity, or lower the round's judge.concurrency.

      - alert: ArenaDiskLow
        expr: max by (job) (arena_disk_free_bytes < 2 * arena_disk_reserved_bytes or arena_disk_free_bytes < 0.05 * arena_disk_size_bytes)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The data directory's disk is nearly full.
          runbook: Expand the volume. Do not delete files from the data directory manually, since reruns need the image archives.

      - alert: ArenaStorageDown
        expr: min by (job) (arena_storage_up) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot reach the storage. After about 10 minutes without it, submissions fail.
          runbook: Run `arena doctor` with the server's environment, and check the bucket and the AWS_* variables.

      - alert: ArenaGpuFault
        # The exporter keeps reporting the last Xid code. The excluded codes are caused by a team's program.
        expr: |
          max by (UUID, Hostname, hostname) (DCGM_FI_DEV_XID_ERRORS > 0 != 13 != 31 != 43 != 45 != 68 != 109)
          unless on (UUID) max by (UUID) (DCGM_FI_DEV_XID_ERRORS offset 1h) == max by (UUID) (DCGM_FI_DEV_XID_ERRORS)
        labels: {severity: critical}
        annotations:
          summary: The GPU {{ $labels.UUID }} of {{ $labels.Hostname }}{{ $labels.hostname }} reported Xid {{ $value }}.
          runbook: Cordon its node, and have an organiser rerun the submissions that ran there, since a failing GPU looks like an agent's crash.
