# promtool test rules alerts.test.yaml
# Each minute, "busy" makes 60 bad calls, "quiet" makes 2 as bad, and "fast" makes 60 good ones.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'prefilltap_ttft_seconds_bucket{prefilltap_tenant="busy", le="0.5"}', values: 0+0x15}
      - {series: 'prefilltap_ttft_seconds_bucket{prefilltap_tenant="busy", le="1"}', values: 0+60x15}
      - {series: 'prefilltap_ttft_seconds_bucket{prefilltap_tenant="busy", le="+Inf"}', values: 0+60x15}
      - {series: 'prefilltap_ttft_seconds_count{prefilltap_tenant="busy"}', values: 0+60x15}
      - {series: 'prefilltap_ttft_seconds_bucket{prefilltap_tenant="quiet", le="1"}', values: 0+2x15}
      - {series: 'prefilltap_ttft_seconds_bucket{prefilltap_tenant="quiet", le="+Inf"}', values: 0+2x15}
      - {series: 'prefilltap_ttft_seconds_count{prefilltap_tenant="quiet"}', values: 0+2x15}
    alert_rule_test:
      - {alertname: SlowFirstToken, eval_time: 4m, exp_alerts: []}
      - alertname: SlowFirstToken
        eval_time: 10m
        exp_alerts:
          - exp_labels: {prefilltap_tenant: busy, severity: warning}
            exp_annotations: {summary: "busy: p95 time to first token is 975ms"}

  - interval: 1m
    input_series:
      - {series: 'prefilltap_tpot_seconds_bucket{prefilltap_tenant="busy", le="0.1"}', values: 0+60x15}
      - {series: 'prefilltap_tpot_seconds_bucket{prefilltap_tenant="busy", le="+Inf"}', values: 0+60x15}
      - {series: 'prefilltap_tpot_seconds_count{prefilltap_tenant="busy"}', values: 0+60x15}
      - {series: 'prefilltap_chunk_interval_seconds_bucket{prefilltap_tenant="busy", le="0.1"}', values: 0+60x15}
      - {series: 'prefilltap_chunk_interval_seconds_bucket{prefilltap_tenant="busy", le="+Inf"}', values: 0+60x15}
      - {series: 'prefilltap_chunk_interval_seconds_count{prefilltap_tenant="busy"}', values: 0+60x15}
      - {series: 'prefilltap_chunk_interval_seconds_bucket{prefilltap_tenant="uncounted", le="0.1"}', values: 0+60x15}
      - {series: 'prefilltap_chunk_interval_seconds_bucket{prefilltap_tenant="uncounted", le="+Inf"}', values: 0+60x15}
      - {series: 'prefilltap_chunk_interval_seconds_count{prefilltap_tenant="uncounted"}', values: 0+60x15}
    alert_rule_test:
      - alertname: SlowTokens
        eval_time: 10m
        exp_alerts:
          - exp_labels: {prefilltap_tenant: busy, severity: warning}
            exp_annotations: {summary: "busy: p95 time per token is 95ms"}
      - alertname: SlowChunks
        eval_time: 10m
        exp_alerts:
          - exp_labels: {prefilltap_tenant: uncounted, severity: warning}
            exp_annotations:
              summary: "uncounted: p95 time between chunks is 95ms"
              description: These streams report no token counts, and a chunk may hold several tokens.

  - interval: 1m
    input_series:
      - {series: 'prefilltap_phase_duration_seconds_sum{prefilltap_tenant="busy", prefilltap_phase="queue"}', values: 0+30x15}
      - {series: 'prefilltap_phase_duration_seconds_count{prefilltap_tenant="busy", prefilltap_phase="queue"}', values: 0+60x15}
      - {series: 'prefilltap_phase_duration_seconds_sum{prefilltap_tenant="busy", prefilltap_phase="prefill"}', values: 0+10x15}
      - {series: 'prefilltap_phase_duration_seconds_sum{prefilltap_tenant="busy", prefilltap_phase="decode"}', values: 0+600x15}
      - {series: 'prefilltap_phase_duration_seconds_sum{prefilltap_tenant="fast", prefilltap_phase="queue"}', values: 0+1x15}
      - {series: 'prefilltap_phase_duration_seconds_count{prefilltap_tenant="fast", prefilltap_phase="queue"}', values: 0+60x15}
    alert_rule_test:
      - alertname: MostlyQueueing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {prefilltap_tenant: busy, severity: warning}
            exp_annotations:
              summary: "busy: 75% of the wait for a first token is queue"
              description: To see whose calls held the server, run `prefilltap report --tempo URL --since 15m`.

  - interval: 1m
    input_series:
      - {series: 'prefilltap_requests_total{prefilltap_tenant="busy", prefilltap_outcome="cancelled"}', values: 0+60x15}
      - {series: 'prefilltap_requests_total{prefilltap_tenant="quiet", prefilltap_outcome="error"}', values: 0+2x15}
      - {series: 'prefilltap_requests_total{prefilltap_tenant="fast", prefilltap_outcome="ok"}', values: 0+60x15}
    alert_rule_test:
      - alertname: CallsNotFinishing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {prefilltap_tenant: busy, severity: warning}
            exp_annotations: {summary: "busy: 100% of calls fail, are cut short or are cancelled"}

  - interval: 1m
    input_series:
      - {series: 'prefilltap_client_lag_duration_seconds_sum{prefilltap_tenant="busy"}', values: 0+30x15}
      - {series: 'prefilltap_requests_total{prefilltap_tenant="busy", prefilltap_outcome="ok"}', values: 0+60x15}
      - {series: 'prefilltap_client_lag_duration_seconds_sum{prefilltap_tenant="fast"}', values: 0+1x15}
      - {series: 'prefilltap_requests_total{prefilltap_tenant="fast", prefilltap_outcome="ok"}', values: 0+60x15}
      - {series: 'prefilltap_calls_in_flight{prefilltap_tenant="busy", prefilltap_phase="unsplit"}', values: 30+0x15}
      - {series: 'prefilltap_calls_in_flight{prefilltap_tenant="fast", prefilltap_phase="decode"}', values: 30+0x15}
    alert_rule_test:
      - alertname: ClientLagging
        eval_time: 10m
        exp_alerts:
          - exp_labels: {prefilltap_tenant: busy, severity: warning}
            exp_annotations:
              summary: "busy: the app itself delays each call by 500ms"
              description: Its event loop is blocked, or a thread holds the GIL. The server is not the cause.
      - alertname: CallsStuckWaiting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {prefilltap_tenant: busy, severity: warning}
            exp_annotations: {summary: "busy: 30 calls are waiting for a first token"}
