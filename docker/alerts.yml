# Example Prometheus alert rules. They work whatever the scrape jobs are called.
# Load them with `rule_files: [alerts.yml]`. docs/sidecar.md says what to do about each sidecar alarm.
groups:
  - name: banditstream-sidecar
    rules:
      - alert: BanditClearLoss
        expr: banditstream_sidecar_alarm{name="loss"} == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The model clearly trails the site's own ranking or random choice. The dashboard says which.
      - alert: BanditOutcomesExcluded
        expr: banditstream_sidecar_alarm{name="outcomes_excluded"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Most outcomes are neither learned from nor counted. The dashboard has the cause.
      - alert: BanditClicksStopped
        expr: banditstream_sidecar_alarm{name="clicks_stopped"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Outcomes arrive without clicks, so the model is learning zeros.
      - alert: BanditOutcomesStopped
        expr: banditstream_sidecar_alarm{name="outcomes_stopped"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No outcomes are arriving. Check the workers and the traffic.
      - alert: BanditSampleRatioMismatch
        expr: banditstream_sidecar_alarm{name="sample_ratio"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Users are not split as the settings say, so relative CTR may be biased.
      - alert: BanditOutcomesMissed
        expr: banditstream_sidecar_alarm{name="outcomes_missed"} == 1
        labels: {severity: warning}
        annotations:
          summary: The sidecar lost counts in the last week. Its dashboard has the cause.
      - alert: BanditSidecarWithoutKafka
        expr: banditstream_sidecar_alarm{name="kafka_unreachable"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sidecar cannot read outcomes.
      - alert: BanditCheckpointsFailing
        expr: banditstream_sidecar_alarm{name="checkpoint_failing"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The sidecar cannot store its totals.
      - alert: BanditUnreadableOutcomes
        expr: increase(banditstream_sidecar_skipped_total{cause="unreadable"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Something is writing records that are not outcomes to the outcomes topic.
      - alert: BanditSidecarDown
        expr: absent(banditstream_sidecar_alarm)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No sidecar is running. Counts are lost if outcomes expire before one returns.

  - name: banditstream-worker
    rules:
      - alert: BanditNoWorkerReady
        expr: absent(banditstream_worker_ready == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is making decisions.
      - alert: BanditWorkerDown
        expr: >
          banditstream_worker_ready == 0
          or (up == 0 and on (job, instance) last_over_time(banditstream_worker_ready[1d]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} is not serving."
      - alert: BanditDecisionsTooLate
        expr: >
          sum(rate(banditstream_worker_decisions_stale_total[5m]))
          > 0.01 * sum(rate(banditstream_worker_decisions_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of decisions come too late to be displayed. Add workers.
      - alert: BanditWindowsOverflow
        expr: increase(banditstream_worker_outcomes_overflow_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Open windows fill join.max_memory_mb on {{ $labels.instance }}, so some teach nothing."
      - alert: BanditLedgerOverflow
        expr: increase(banditstream_worker_ledger_overflow_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Clicked slots fill rewards.max_memory_mb on {{ $labels.instance }}, so late events are missed."
      - alert: BanditClicksBehind
        expr: banditstream_worker_clicks_behind_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is behind on clicks, so its windows stay open."
      - alert: BanditClicksNotJoining
        expr: >
          sum(rate(banditstream_worker_clicks_orphan_total[30m]) + rate(banditstream_worker_clicks_late_total[30m]))
          > 0.1 * sum(rate(banditstream_worker_clicks_total[30m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of clicks are late or have no impression. Check ids, keys and join.window_s.
      - alert: BanditDeadLetters
        expr: >
          sum(rate(banditstream_worker_dead_letters_total[10m]))
          > 0.001 * sum(rate(banditstream_worker_impressions_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Events are being refused. The dead-letters topic has the cause of each.
