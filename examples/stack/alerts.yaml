# Each alert is per tenant, and needs 20 calls so that one slow call pages nobody.
# Keep a latency threshold on a bucket bound: there, a histogram's percentile crosses it exactly.
groups:
  - name: prefilltap
    rules:
      - alert: SlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (prefilltap_tenant, le) (rate(prefilltap_ttft_seconds_bucket[5m]))) > 0.5
          and sum by (prefilltap_tenant) (increase(prefilltap_ttft_seconds_count[5m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.prefilltap_tenant "(no tenant)" }}: p95 time to first token is {{ $value | humanizeDuration }}'

      - alert: SlowTokens
        expr: |
          histogram_quantile(0.95, sum by (prefilltap_tenant, le) (rate(prefilltap_tpot_seconds_bucket[5m]))) > 0.05
          and sum by (prefilltap_tenant) (increase(prefilltap_tpot_seconds_count[5m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.prefilltap_tenant "(no tenant)" }}: p95 time per token is {{ $value | humanizeDuration }}'

      # Streams that carry no usage have no time per token, so their chunks stand in.
      - alert: SlowChunks
        expr: |
          histogram_quantile(0.95, sum by (prefilltap_tenant, le) (rate(prefilltap_chunk_interval_seconds_bucket[5m]))) > 0.05
          and sum by (prefilltap_tenant) (increase(prefilltap_chunk_interval_seconds_count[5m])) >= 20
          unless sum by (prefilltap_tenant) (increase(prefilltap_tpot_seconds_count[5m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.prefilltap_tenant "(no tenant)" }}: p95 time between chunks is {{ $value | humanizeDuration }}'
          description: These streams report no token counts, and a chunk may hold several tokens.

      # Unsplit wait counts against the share, never towards it. The floor of 0.1 s a call spares a fast
      # server, where a few milliseconds of queue are a large share.
      - alert: MostlyQueueing
        expr: |
          sum by (prefilltap_tenant) (rate(prefilltap_phase_duration_seconds_sum{prefilltap_phase="queue"}[5m]))
            / sum by (prefilltap_tenant) (rate(prefilltap_phase_duration_seconds_sum{prefilltap_phase!~"decode|server"}[5m])) > 0.5
          and sum by (prefilltap_tenant) (rate(prefilltap_phase_duration_seconds_sum{prefilltap_phase="queue"}[5m]))
            / sum by (prefilltap_tenant) (rate(prefilltap_phase_duration_seconds_count{prefilltap_phase="queue"}[5m])) > 0.1
          and sum by (prefilltap_tenant) (increase(prefilltap_phase_duration_seconds_count{prefilltap_phase="queue"}[5m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.prefilltap_tenant "(no tenant)" }}: {{ $value | humanizePercentage }} of the wait for a first token is queue'
          description: To see whose calls held the server, run `prefilltap report --tempo URL --since 15m`.

      # A call that times out or is given up while it waits has no time to first token, so the worst
      # overload is silent in the alerts above.
      - alert: CallsNotFinishing
        expr: |
          sum by (prefilltap_tenant) (rate(prefilltap_requests_total{prefilltap_outcome!="ok"}[5m]))
            / sum by (prefilltap_tenant) (rate(prefilltap_requests_total[5m])) > 0.2
          and sum by (prefilltap_tenant) (increase(prefilltap_requests_total[5m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.prefilltap_tenant "(no tenant)" }}: {{ $value | humanizePercentage }} of calls fail, are cut short or are cancelled'

      # The app's own delay is left out of every phase and of the time to first token, though its users feel it.
      - alert: ClientLagging
        expr: |
          sum by (prefilltap_tenant) (rate(prefilltap_client_lag_duration_seconds_sum[5m]))
            / sum by (prefilltap_tenant) (rate(prefilltap_requests_total[5m])) > 0.25
          and sum by (prefilltap_tenant) (increase(prefilltap_requests_total[5m])) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.prefilltap_tenant "(no tenant)" }}: the app itself delays each call by {{ $value | humanizeDuration }}'
          description: Its event loop is blocked, or a thread holds the GIL. The server is not the cause.

      # Calls that hang do not end, so no histogram counts them.
      - alert: CallsStuckWaiting
        expr: |
          sum by (prefilltap_tenant) (prefilltap_calls_in_flight{prefilltap_phase!~"decode|server"}) >= 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.prefilltap_tenant "(no tenant)" }}: {{ $value }} calls are waiting for a first token'
