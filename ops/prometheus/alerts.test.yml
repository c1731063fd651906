# promtool test rules alerts.test.yml
# In each test the instance `ill` must fire, and `well` must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: 'up{instance="ill", job="appliance"}'
        values: 0x40
      - series: 'up{instance="well", job="appliance"}'
        values: 1x19 0 1x20
    alert_rule_test:
      - alertname: ApplianceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: critical }
            exp_annotations:
              summary: Prometheus cannot scrape the appliance.
              runbook: docs/monitoring.md#appliancedown
  - interval: 1m
    input_series:
      - series: 'appliance_ready{instance="ill"}'
        values: 0x40
      - series: 'appliance_ready{instance="well"}'
        values: 1x17 0 0 0 1x20
      - series: 'appliance_ready{instance="well", model_name="unloaded"}'
        values: 0x40
    alert_rule_test:
      - alertname: ApplianceNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: critical }
            exp_annotations:
              summary: The appliance is not ready for requests.
              runbook: docs/monitoring.md#appliancenotready
  - interval: 1m
    input_series:
      # It is being tried again just now.
      - series: 'appliance_model_state{instance="ill", model_name="chat", state="failed"}'
        values: 1x18 stale
      - series: 'appliance_model_state{instance="ill", model_name="chat", state="starting"}'
        values: _x19 1x5
      - series: 'appliance_model_state{instance="well", model_name="recovered", state="failed"}'
        values: 1x15 stale
      - series: 'appliance_model_state{instance="well", model_name="recovered", state="ready"}'
        values: _x16 1x20
      - series: 'appliance_model_state{instance="well", model_name="deleted", state="failed"}'
        values: 1x15 stale
      - series: 'appliance_model_state{instance="well", model_name="added again", state="failed"}'
        values: _x10 1 stale
      - series: 'appliance_model_state{instance="well", model_name="added again", state="downloading"}'
        values: _x11 1x20
      - series: 'appliance_model_state{instance="well", model_name="unloaded", state="unloaded"}'
        values: 1x40
      - series: 'appliance_model_state{instance="well", model_name="asleep", state="asleep"}'
        values: 1x40
    alert_rule_test:
      - alertname: ModelFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, model_name: chat, severity: critical }
            exp_annotations:
              summary: A model cannot start.
              runbook: docs/monitoring.md#modelfailed
  - interval: 1m
    input_series:
      - series: 'appliance_ready{instance="ill", model_name="chat"}'
        values: 0x40
      - series: 'appliance_model_state{instance="ill", model_name="chat", state="ready"}'
        values: 1x40
      - series: 'appliance_ready{instance="ill", model_name="embedder"}'
        values: 1x40
      - series: 'appliance_model_state{instance="ill", model_name="embedder", state="ready"}'
        values: 1x40
      - series: 'appliance_ready{instance="well", model_name="chat"}'
        values: 1x40
      - series: 'appliance_model_state{instance="well", model_name="chat", state="asleep"}'
        values: 1x40
      - series: 'appliance_ready{instance="well", model_name="unloaded"}'
        values: 0x40
      - series: 'appliance_model_state{instance="well", model_name="unloaded", state="unloaded"}'
        values: 1x40
      - series: 'appliance_ready{instance="well", model_name="loading"}'
        values: 0x40
      - series: 'appliance_model_state{instance="well", model_name="loading", state="unloaded"}'
        values: 1x17 stale
      - series: 'appliance_model_state{instance="well", model_name="loading", state="starting"}'
        values: _x18 1x20
      # ApplianceNotReady fires for this one.
      - series: 'appliance_ready{instance="down", model_name="chat"}'
        values: 0x40
      - series: 'appliance_model_state{instance="down", model_name="chat", state="starting"}'
        values: 1x40
    alert_rule_test:
      - alertname: ModelNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, model_name: chat, severity: critical }
            exp_annotations:
              summary: A model's engine hangs, or does not finish starting.
              runbook: docs/monitoring.md#modelnotready
  - interval: 1m
    input_series:
      - series: 'appliance_restarts_total{instance="ill", role="engine"}'
        values: 0+1x40
      - series: 'appliance_restarts_total{instance="well", role="engine"}'
        values: 0x10 1x30
    alert_rule_test:
      - alertname: ChildRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: critical }
            exp_annotations:
              summary: A process keeps restarting.
              runbook: docs/monitoring.md#childrestarting
  - interval: 1m
    input_series:
      - series: 'sglang:http_responses_total{instance="ill", endpoint="/generate", status_code="500"}'
        values: 0+10x40
      - series: 'sglang:http_responses_total{instance="ill", endpoint="/generate", status_code="200"}'
        values: 0+90x40
      - series: 'sglang:http_responses_total{instance="well", endpoint="/generate", status_code="429"}'
        values: 0+50x40
      - series: 'sglang:http_responses_total{instance="well", endpoint="/generate", status_code="503"}'
        values: 0+1x40
      - series: 'sglang:http_responses_total{instance="well", endpoint="/generate", status_code="200"}'
        values: 0+90x40
    alert_rule_test:
      - alertname: RequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: critical }
            exp_annotations:
              summary: Over 5% of inference requests get a 5xx.
              runbook: docs/monitoring.md#requestsfailing
  - interval: 1m
    input_series:
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="ill", model_name="chat", le="2"}'
        values: 0x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="ill", model_name="chat", le="4"}'
        values: 0+10x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="ill", model_name="chat", le="+Inf"}'
        values: 0+10x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="well", model_name="chat", le="2"}'
        values: 0+10x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="well", model_name="chat", le="4"}'
        values: 0+10x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="well", model_name="chat", le="+Inf"}'
        values: 0+10x40
      # A busy, fast model does not hide it.
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="ill", model_name="embedder", le="2"}'
        values: 0+1000x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="ill", model_name="embedder", le="4"}'
        values: 0+1000x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="ill", model_name="embedder", le="+Inf"}'
        values: 0+1000x40
      - series: 'appliance_model_sleeps_total{instance="ill", model_name="chat"}'
        values: 3x40
      # This one sleeps for another.
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="well", model_name="rare", le="2"}'
        values: 0x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="well", model_name="rare", le="4"}'
        values: 0+10x40
      - series: 'sglang:time_to_first_token_seconds_bucket{instance="well", model_name="rare", le="+Inf"}'
        values: 0+10x40
      - series: 'appliance_model_sleeps_total{instance="well", model_name="rare"}'
        values: 0+1x40
    alert_rule_test:
      - alertname: FirstTokenSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, model_name: chat, severity: warning }
            exp_annotations:
              summary: The p95 time to first token is over 2 s.
              runbook: docs/monitoring.md#firsttokenslow
  - interval: 1m
    input_series:
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="ill", model_name="chat", le="0.2"}'
        values: 0x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="ill", model_name="chat", le="0.4"}'
        values: 0+10x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="ill", model_name="chat", le="+Inf"}'
        values: 0+10x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="well", model_name="chat", le="0.2"}'
        values: 0+10x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="well", model_name="chat", le="0.4"}'
        values: 0+10x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="well", model_name="chat", le="+Inf"}'
        values: 0+10x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="ill", model_name="small", le="0.2"}'
        values: 0+1000x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="ill", model_name="small", le="0.4"}'
        values: 0+1000x40
      - series: 'sglang:inter_token_latency_seconds_bucket{instance="ill", model_name="small", le="+Inf"}'
        values: 0+1000x40
    alert_rule_test:
      - alertname: TokensSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, model_name: chat, severity: warning }
            exp_annotations:
              summary: The p95 inter-token latency is over 200 ms.
              runbook: docs/monitoring.md#tokensslow
  - interval: 1m
    input_series:
      - series: 'sglang:num_retracted_requests_total{instance="ill", model_name="chat"}'
        values: 0+120x40
      - series: 'sglang:num_retracted_requests_total{instance="well", model_name="chat"}'
        values: 0+6x40
    alert_rule_test:
      - alertname: PoolThrashing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, model_name: chat, severity: warning }
            exp_annotations:
              summary: Over one request a second is preempted.
              runbook: docs/monitoring.md#poolthrashing
  - interval: 1m
    input_series:
      - series: 'appliance_journal_lag_seconds{instance="ill"}'
        values: 0+60x40
      - series: 'appliance_journal_lag_seconds{instance="well"}'
        values: 0.5x40
    alert_rule_test:
      - alertname: UsageNotStored
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: warning }
            exp_annotations:
              summary: Usage is not reaching the database.
              runbook: docs/monitoring.md#usagenotstored
  - interval: 1m
    input_series:
      - series: 'appliance_gpu_temperature_celsius{instance="ill"}'
        values: 90x40
      - series: 'appliance_gpu_temperature_celsius{instance="well"}'
        values: 70x40
    alert_rule_test:
      - alertname: GpuHot
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: ill, severity: warning }
            exp_annotations:
              summary: The GPU is over 85 degrees Celsius.
              runbook: docs/monitoring.md#gpuhot
  - interval: 1m
    input_series:
      - series: 'appliance_weights_lost{instance="ill", model_name="chat"}'
        values: 1x40
      - series: 'appliance_weights_lost{instance="well", model_name="chat"}'
        values: 0x40
    alert_rule_test:
      - alertname: WeightsLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: { instance: ill, model_name: chat, severity: critical }
            exp_annotations:
              summary: A restart could not restore the active weights.
              runbook: docs/monitoring.md#weightslost
  - interval: 1m
    input_series:
      - series: 'appliance_weights_behind{instance="ill"}'
        values: 1x40
      - series: 'appliance_weights_behind{instance="well"}'
        values: 0x40
    alert_rule_test:
      - alertname: WeightsBehind
        eval_time: 7m
        exp_alerts:
          - exp_labels: { instance: ill, severity: warning }
            exp_annotations:
              summary: The appliance cannot serve its fleet's weight version.
              runbook: docs/monitoring.md#weightsbehind
  - interval: 1m
    input_series:
      - series: 'appliance_tenant_budget_alert{instance="a", tenant="near", budget="spend_limit"}'
        values: 0.8x40
      - series: 'appliance_tenant_budget_alert{instance="a", tenant="spent", budget="token_budget"}'
        values: 0.8x40
      - series: 'appliance_tenant_budget_alert{instance="b", tenant="spent", budget="token_budget"}'
        values: 1x40
      - series: 'appliance_tenant_budget_alert{instance="a", tenant="well", budget="spend_limit"}'
        values: 0x40
    alert_rule_test:
      - alertname: BudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: { tenant: near, budget: spend_limit, severity: info }
            exp_annotations:
              summary: A tenant has used most of a budget.
              runbook: docs/monitoring.md#budgetnearlyspent
      - alertname: BudgetSpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: { tenant: spent, budget: token_budget, severity: warning }
            exp_annotations:
              summary: A tenant's budget is spent, so its requests are refused.
              runbook: docs/monitoring.md#budgetspent
