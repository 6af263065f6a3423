# Unit tests of the alert rules. Run them with `promtool test rules alerts.test.yaml`.
rule_files: [alerts.yaml]
tests:
  - name: the server is reported down only when its last replica is down
    interval: 1m
    input_series:
      - {series: 'arena_build_info{job="arena", instance="a"}', values: 1x10 stale}
      - {series: 'arena_build_info{job="arena", instance="b"}', values: 1x30 stale}
    alert_rule_test:
      - {alertname: ArenaDown, eval_time: 30m}
      - alertname: ArenaDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: arena, severity: critical}
            exp_annotations:
              summary: No server replica responds to Prometheus scrapes.
              runbook: Read the target's last error in Prometheus. HTTP 401 means that the token is wrong, and 503 that the database is unavailable. Otherwise, restart the server.

  - name: a server that was never scraped is down
    interval: 1m
    input_series:
      - {series: 'up{job="arena", instance="a"}', values: 0x10}
    alert_rule_test:
      - alertname: ArenaDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No server replica responds to Prometheus scrapes.
              runbook: Read the target's last error in Prometheus. HTTP 401 means that the token is wrong, and 503 that the database is unavailable. Otherwise, restart the server.

  - name: a scrape without a token raises an alert
    interval: 1m
    input_series:
      - {series: 'arena_metrics_withheld{job="arena", instance="a"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: ArenaMetricsWithheld, eval_time: 10m}
      - alertname: ArenaMetricsWithheld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: arena, severity: warning}
            exp_annotations:
              summary: Prometheus sees only the public rounds' queue, so the other alerts cannot fire.
              runbook: Give the scrape job the server's ARENA_METRICS_TOKEN, or an ops user's token.

  - name: a worker restart raises no alert, and losing all workers raises exactly one
    interval: 1m
    input_series:
      - {series: 'arena_workers{job="arena", instance="a", state="ready"}', values: 2 0 0 2x6 1x19 0x30}
      - {series: 'arena_workers{job="arena", instance="a", state="blocked"}', values: 0x9 1x19 2x30}
    alert_rule_test:
      - {alertname: ArenaNoWorker, eval_time: 2m}
      - {alertname: ArenaWorkerBlocked, eval_time: 20m}
      - alertname: ArenaWorkerBlocked
        eval_time: 28m
        exp_alerts:
          - exp_labels: {job: arena, severity: warning}
            exp_annotations:
              summary: A worker cannot run images, and its GPUs are idle.
              runbook: Run `arena jobs` to see which worker is blocked and why. The usual cause is its Docker engine or its disk.
      - alertname: ArenaNoWorker
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: arena, severity: critical}
            exp_annotations:
              summary: No worker can run images, so all submissions are waiting.
              runbook: Run `arena jobs` for each worker's reason, then `arena doctor` where that worker runs.
      - {alertname: ArenaWorkerBlocked, eval_time: 50m}

  - name: a long wait is a stall only while no slot is in use
    interval: 1m
    input_series:
      - {series: 'arena_queue_age_seconds{job="arena", instance="a", kind="shard"}', values: 0+60x60}
      - {series: 'arena_gpu_slots_in_use{job="arena", instance="a"}', values: 8x40 0x20}
      - {series: 'arena_workers{job="arena", instance="a", state="ready"}', values: 1x60}
    alert_rule_test:
      - {alertname: ArenaQueueStalled, eval_time: 40m}
      - alertname: ArenaQueueStalled
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: arena, severity: critical}
            exp_annotations:
              summary: Submissions are waiting, and no slot is in use.
              runbook: Run `arena status ID` on a waiting submission to see the reason, such as a dataset that failed validation.

  - name: 100 hours of work is under a day for 8 slots, and over a day for 4
    interval: 1m
    input_series:
      - {series: 'arena_backlog_seconds{job="arena", instance="a"}', values: 360000x160}
      - {series: 'arena_gpu_slots{job="arena", instance="a"}', values: 8x40 4x60 0x60}
    alert_rule_test:
      - {alertname: ArenaBacklogLong, eval_time: 40m}
      - alertname: ArenaBacklogLong
        eval_time: 90m
        exp_alerts:
          - exp_labels: {job: arena, severity: warning}
            exp_annotations:
              summary: The queue holds more than a day of work for the current slots.
              runbook: Add GPUs or lower the round's quota, and tell the organisers when results will be ready.
      - {alertname: ArenaBacklogLong, eval_time: 150m}

  - name: only a new failure is reported, and the alert lasts one hour
    interval: 1m
    input_series:
      - {series: 'arena_runs{job="arena", instance="a", state="failed"}', values: 3x20 4x80}
    alert_rule_test:
      - {alertname: ArenaRunsFailing, eval_time: 20m}
      - alertname: ArenaRunsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: arena, severity: warning}
            exp_annotations:
              summary: A submission failed because of a platform error in the last hour.
              runbook: Read the failed job's error in `arena jobs`, fix the cause, and have an organiser run `arena entry rerun ID`.
      - {alertname: ArenaRunsFailing, eval_time: 90m}

  - name: faults are not summed over replicas, and agent faults raise no alert
    interval: 1m
    input_series:
      - {series: 'arena_faults_total{job="arena", instance="a", owner="platform", cause="evicted"}', values: 0x9 4x29 10x9}
      - {series: 'arena_faults_total{job="arena", instance="b", owner="platform", cause="evicted"}', values: 0x9 4x29 10x9}
      - {series: 'arena_faults_total{job="arena", instance="a", owner="agent", cause="crashed"}', values: 0+9x50}
    alert_rule_test:
      - {alertname: ArenaPlatformFaults, eval_time: 35m}
      - alertname: ArenaPlatformFaults
        eval_time: 45m
        exp_alerts:
          - exp_labels: {job: arena, cause: evicted, severity: warning}
            exp_annotations:
              summary: Jobs are retried repeatedly because of the platform error evicted.
              runbook: Read the jobs' last errors in `arena jobs`. If they share a worker or a node, take it out of service. For `unschedulable`, run `arena doctor` and read the result of its `room` check, which reports cluster capacity.

  - name: 1 replay in 101 sessions raises no alert, and 10 in 110 do
    interval: 1m
    input_series:
      - {series: 'arena_sessions_total{job="arena", instance="a", outcome="played"}', values: 0+100x80}
      - {series: 'arena_sessions_total{job="arena", instance="a", outcome="replayed"}', values: 0+1x40 50+10x39}
    alert_rule_test:
      - {alertname: ArenaSessionsReplayed, eval_time: 40m}
      - alertname: ArenaSessionsReplayed
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: arena, severity: warning}
            exp_annotations:
              summary: Over 5% of sessions are discarded and replayed because the simulator sends frames late.
              runbook: Scores are not affected. Run `arena doctor` on the worker, free a CPU core, or lower the round's sessions_per_container.

  - name: errors count as judge failures, and rate limits do not
    interval: 1m
    input_series:
      - {series: 'arena_judge_requests_total{job="arena", instance="a", service="judge", outcome="ok"}', values: 0+10x60}
      - {series: 'arena_judge_requests_total{job="arena", instance="a", service="judge", outcome="rate_limited"}', values: 0+10x60}
      - {series: 'arena_judge_requests_total{job="arena", instance="a", service="judge", outcome="failed"}', values: 0+1x30 40+10x29}
    alert_rule_test:
      - {alertname: ArenaJudgeFailing, eval_time: 30m}
      - alertname: ArenaJudgeFailing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {job: arena, service: judge, severity: warning}
            exp_annotations:
              summary: Over 20% of requests to the judge fail.
              runbook: Run `arena doctor` with the worker's environment. The outcome `denied` means a wrong API key, exhausted credit or a wrong model name.

  - name: a judge is slow when its responses take over 2 minutes
    interval: 1m
    input_series:
      - {series: 'arena_judge_latency_seconds_bucket{job="arena", instance="a", service="judge", le="120.0"}', values: 0+10x30 300+1x39}
      - {series: 'arena_judge_latency_seconds_bucket{job="arena", instance="a", service="judge", le="300.0"}', values: 0+10x70}
      - {series: 'arena_judge_latency_seconds_bucket{job="arena", instance="a", service="judge", le="+Inf"}', values: 0+10x70}
    alert_rule_test:
      - {alertname: ArenaJudgeSlow, eval_time: 30m}
      - alertname: ArenaJudgeSlow
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: arena, service: judge, severity: warning}
            exp_annotations:
              summary: The judge takes over 2 minutes at p95, and requests time out after 5 minutes.
              runbook: Give the model's server more capacity, or lower the round's judge.concurrency.

  - name: a small disk is low at twice its reserve
    interval: 1m
    input_series:
      - {series: 'arena_disk_free_bytes{job="arena", instance="a"}', values: 21x20 19x20}
      - {series: 'arena_disk_size_bytes{job="arena", instance="a"}', values: 100x41}
      - {series: 'arena_disk_reserved_bytes{job="arena", instance="a"}', values: 10x41}
    alert_rule_test:
      - {alertname: ArenaDiskLow, eval_time: 20m}
      - alertname: ArenaDiskLow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: arena, severity: critical}
            exp_annotations:
              summary: The data directory's disk is nearly full.
              runbook: Expand the volume. Do not delete files from the data directory manually, since reruns need the image archives.

  - name: a large disk is low at 5%
    interval: 1m
    input_series:
      - {series: 'arena_disk_free_bytes{job="arena", instance="a"}', values: 51x20 49x20}
      - {series: 'arena_disk_size_bytes{job="arena", instance="a"}', values: 1000x41}
      - {series: 'arena_disk_reserved_bytes{job="arena", instance="a"}', values: 10x41}
    alert_rule_test:
      - {alertname: ArenaDiskLow, eval_time: 20m}
      - alertname: ArenaDiskLow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: arena, severity: critical}
            exp_annotations:
              summary: The data directory's disk is nearly full.
              runbook: Expand the volume. Do not delete files from the data directory manually, since reruns need the image archives.

  - name: one replica that cannot reach the storage raises an alert
    interval: 1m
    input_series:
      - {series: 'arena_storage_up{job="arena", instance="a"}', values: 1x20}
      - {series: 'arena_storage_up{job="arena", instance="b"}', values: 1 0 1x8 0x9}
    alert_rule_test:
      - {alertname: ArenaStorageDown, eval_time: 2m}
      - alertname: ArenaStorageDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: arena, severity: critical}
            exp_annotations:
              summary: A replica cannot reach the storage. After about 10 minutes without it, submissions fail.
              runbook: Run `arena doctor` with the server's environment, and check the bucket and the AWS_* variables.

  - name: a GPU hardware error is reported for an hour, and an application error is ignored (Hostname)
    interval: 1m
    input_series:
      - {series: 'DCGM_FI_DEV_XID_ERRORS{job="arena", instance="a", UUID="GPU-1", Hostname="node-1"}', values: 0x9 31x9 79x90}
    alert_rule_test:
      - {alertname: ArenaGpuFault, eval_time: 15m}
      - alertname: ArenaGpuFault
        eval_time: 25m
        exp_alerts:
          - exp_labels: {UUID: GPU-1, Hostname: node-1, severity: critical}
            exp_annotations:
              summary: The GPU GPU-1 of node-1 reported Xid 79.
              runbook: Cordon its node, and have an organiser rerun the submissions that ran there, since a failing GPU looks like an agent's crash.
      - {alertname: ArenaGpuFault, eval_time: 100m}

  - name: a GPU hardware error is reported for an hour, and an application error is ignored (hostname)
    interval: 1m
    input_series:
      - {series: 'DCGM_FI_DEV_XID_ERRORS{job="arena", instance="a", UUID="GPU-1", hostname="node-1"}', values: 0x9 31x9 79x90}
    alert_rule_test:
      - {alertname: ArenaGpuFault, eval_time: 15m}
      - alertname: ArenaGpuFault
        eval_time: 25m
        exp_alerts:
          - exp_labels: {UUID: GPU-1, hostname: node-1, severity: critical}
            exp_annotations:
              summary: The GPU GPU-1 of node-1 reported Xid 79.
              runbook: Cordon its node, and have an organiser rerun the submissions that ran there, since a failing GPU looks like an agent's crash.
      - {alertname: ArenaGpuFault, eval_time: 100m}
