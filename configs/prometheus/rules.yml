# The thresholds are starting points. rules_test.yml shows when each alert fires.
groups:
  - name: decoder
    rules:
      - record: instance:decoder_heartbeat_latency_seconds:p99_5m
        expr: >
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(decoder_heartbeat_latency_seconds_bucket[5m])))

      - record: subgraph:decoder_request_latency_seconds:p99_5m
        expr: >
          histogram_quantile(0.99,
            sum by (job, instance, subgraph, le) (
              rate(decoder_request_latency_seconds_bucket{status="OK"}[5m])))

      - record: subgraph:decoder_requests:rate5m
        expr: sum by (job, instance, subgraph) (rate(decoder_request_latency_seconds_count[5m]))

      # A caller's own mistake is not the server's error.
      - record: subgraph:decoder_request_errors:ratio_rate5m
        expr: >
          sum by (job, instance, subgraph) (
            rate(decoder_request_latency_seconds_count{
              status!~"OK|CANCELLED|INVALID_ARGUMENT|NOT_FOUND|FAILED_PRECONDITION|OUT_OF_RANGE|UNAUTHENTICATED|PERMISSION_DENIED|UNIMPLEMENTED"
            }[5m]))
          / subgraph:decoder_requests:rate5m

      # A decode job exits when training has finished, so remove its target then.
      - alert: DecoderDown
        expr: up{job="decoder"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. It has exited, or the token is wrong."

      # No `for`: the daemon has already waited for --heartbeat_timeout.
      - alert: DecoderHeartbeatLost
        expr: decoder_healthy == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost its device, and is trying to get it back."

      - alert: DecoderHeartbeatSlow
        expr: instance:decoder_heartbeat_latency_seconds:p99_5m > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has slow heartbeats. Its device or network is overloaded."

      - alert: DecoderHeartbeatFlapping
        expr: increase(decoder_heartbeat_failures_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} missed three or more heartbeats within an hour."

      # In checkpoints, since a number of steps means something else for each model.
      - alert: DecoderBehind
        expr: decoder_checkpoints_waiting >= 3
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is {{ $value }} checkpoints behind the trainer."

      # A checkpoint that is still being copied is rejected for a while.
      - alert: DecoderCheckpointRejected
        expr: decoder_checkpoints_rejected > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use a checkpoint. Its status page says why."

      # The series starts with the first loss, which `increase` alone would miss.
      - alert: DecoderCheckpointLost
        expr: >
          increase(decoder_checkpoints_total{outcome="lost"}[1h]) > 0
          or (decoder_checkpoints_total{outcome="lost"}
            unless decoder_checkpoints_total{outcome="lost"} offset 1h)
        labels: {severity: warning}
        annotations:
          summary: "The trainer deleted a checkpoint before {{ $labels.instance }} had scored it."

      - alert: DecoderStorageFailing
        expr: increase(decoder_storage_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read its run, or write its scores."

      - alert: DecoderConfigRefused
        expr: decoder_config_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses its config file, and serves by the one before."

      - alert: DecoderRolledBack
        expr: decoder_rollout{state="rolled back"}
        labels: {severity: warning}
        annotations:
          summary: "A version of {{ $labels.model }} was rolled back for its {{ $labels.reason }}."

      - alert: DecoderRequestsSlow
        expr: subgraph:decoder_request_latency_seconds:p99_5m > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.subgraph }} on {{ $labels.instance }} is over a second."

      - alert: DecoderRequestErrors
        expr: subgraph:decoder_request_errors:ratio_rate5m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests for {{ $labels.subgraph }}
            on {{ $labels.instance }} fail.
