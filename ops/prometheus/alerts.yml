groups:
  - name: appliance
    rules:
      - alert: ApplianceDown
        expr: max by (instance) (up{job="appliance"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot scrape the appliance.
          runbook: docs/monitoring.md#appliancedown
      - alert: ApplianceNotReady
        expr: max by (instance) (appliance_ready) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The appliance is not ready for requests.
          runbook: docs/monitoring.md#appliancenotready
      - alert: ModelFailed
        # A failed model is tried again and again, and is in other states meanwhile. One that fails
        # as it is added is gone at once, so one sample is not enough.
        expr: |
          sum by (instance, model_name) (sum_over_time(appliance_model_state{state="failed"}[15m])) > 1
            and on (instance, model_name) appliance_model_state{state!~"ready|asleep|unloaded"}
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A model cannot start.
          runbook: docs/monitoring.md#modelfailed
      - alert: ModelNotReady
        # An unloaded model is not ready, and that is normal. If none is, ApplianceNotReady fires.
        expr: |
          max by (instance, model_name) (appliance_ready) == 0
            and on (instance, model_name) appliance_model_state{state=~"starting|ready"}
            and on (instance) appliance_ready == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A model's engine hangs, or does not finish starting.
          runbook: docs/monitoring.md#modelnotready
      - alert: ChildRestarting
        expr: sum by (instance) (increase(appliance_restarts_total[15m])) > 2
        labels: { severity: critical }
        annotations:
          summary: A process keeps restarting.
          runbook: docs/monitoring.md#childrestarting
      - alert: RequestsFailing
        expr: |
          sum by (instance) (rate(sglang:http_responses_total{endpoint=~"/generate|/v1/.*", status_code=~"5.."}[5m]))
            / sum by (instance) (rate(sglang:http_responses_total{endpoint=~"/generate|/v1/.*"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of inference requests get a 5xx.
          runbook: docs/monitoring.md#requestsfailing
      - alert: FirstTokenSlow
        # The requests of a model that takes turns with another wait for its turn.
        expr: |
          histogram_quantile(0.95, sum by (instance, model_name, le) (rate(sglang:time_to_first_token_seconds_bucket[5m]))) > 2
            unless on (instance, model_name) increase(appliance_model_sleeps_total[15m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The p95 time to first token is over 2 s.
          runbook: docs/monitoring.md#firsttokenslow
      - alert: TokensSlow
        expr: histogram_quantile(0.95, sum by (instance, model_name, le) (rate(sglang:inter_token_latency_seconds_bucket[5m]))) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The p95 inter-token latency is over 200 ms.
          runbook: docs/monitoring.md#tokensslow
      - alert: PoolThrashing
        expr: sum by (instance, model_name) (rate(sglang:num_retracted_requests_total[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over one request a second is preempted.
          runbook: docs/monitoring.md#poolthrashing
      - alert: UsageNotStored
        expr: max by (instance) (appliance_journal_lag_seconds) > 120
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Usage is not reaching the database.
          runbook: docs/monitoring.md#usagenotstored
      - alert: GpuHot
        expr: max by (instance) (appliance_gpu_temperature_celsius) > 85
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The GPU is over 85 degrees Celsius.
          runbook: docs/monitoring.md#gpuhot
      - alert: WeightsLost
        expr: max by (instance, model_name) (appliance_weights_lost) > 0
        labels: { severity: critical }
        annotations:
          summary: A restart could not restore the active weights.
          runbook: docs/monitoring.md#weightslost
      - alert: WeightsBehind
        expr: max by (instance) (appliance_weights_behind) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The appliance cannot serve its fleet's weight version.
          runbook: docs/monitoring.md#weightsbehind
      - alert: BudgetNearlySpent
        expr: max by (tenant, budget) (appliance_tenant_budget_alert) > 0 < 1
        labels: { severity: info }
        annotations:
          summary: A tenant has used most of a budget.
          runbook: docs/monitoring.md#budgetnearlyspent
      - alert: BudgetSpent
        expr: max by (tenant, budget) (appliance_tenant_budget_alert) == 1
        labels: { severity: warning }
        annotations:
          summary: A tenant's budget is spent, so its requests are refused.
          runbook: docs/monitoring.md#budgetspent
