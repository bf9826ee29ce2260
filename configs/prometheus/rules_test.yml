# promtool test rules configs/prometheus/rules_test.yml
# In each test, instance `a` is in trouble and instance `b` comes near to it but stays quiet.
rule_files:
  - rules.yml
evaluation_interval: 1m

tests:
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="decoder", instance="a"}', values: 1 0x10}
      - {series: 'up{job="decoder", instance="b"}', values: 1 1 1 1 0 0 0 1}
      - {series: 'up{job="other", instance="c"}', values: 0x10}
    alert_rule_test:
      - alertname: DecoderDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: decoder, instance: a}
            exp_annotations: {summary: "a does not answer. It has exited, or the token is wrong."}

  - name: heartbeat lost
    interval: 1m
    input_series:
      - {series: 'decoder_healthy{instance="a"}', values: 1 1 0}
      - {series: 'decoder_healthy{instance="b"}', values: 1 0 1}
    alert_rule_test:
      - alertname: DecoderHeartbeatLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a has lost its device, and is trying to get it back."}

  - name: heartbeat slow
    interval: 1m
    input_series:
      - {series: 'decoder_heartbeat_latency_seconds_bucket{instance="a", le="1.0"}', values: 0+3x20}
      - {series: 'decoder_heartbeat_latency_seconds_bucket{instance="a", le="2.5"}', values: 0+6x20}
      - {series: 'decoder_heartbeat_latency_seconds_bucket{instance="a", le="+Inf"}', values: 0+6x20}
      - {series: 'decoder_heartbeat_latency_seconds_bucket{instance="b", le="1.0"}', values: 0+6x20}
      - {series: 'decoder_heartbeat_latency_seconds_bucket{instance="b", le="+Inf"}', values: 0+6x20}
    alert_rule_test:
      - {alertname: DecoderHeartbeatSlow, eval_time: 9m, exp_alerts: []}
      - alertname: DecoderHeartbeatSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a has slow heartbeats. Its device or network is overloaded."}

  - name: heartbeat flapping
    interval: 1m
    input_series:
      - {series: 'decoder_heartbeat_failures_total{instance="a"}', values: 0x30 1x9 2x9 3x19}
      - {series: 'decoder_heartbeat_failures_total{instance="b"}', values: 0x30 1x9 2x29}
    alert_rule_test:
      - alertname: DecoderHeartbeatFlapping
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a missed three or more heartbeats within an hour."}

  - name: behind
    interval: 1m
    input_series:
      - {series: 'decoder_checkpoints_waiting{instance="a"}', values: 4x40}
      - {series: 'decoder_checkpoints_waiting{instance="b"}', values: 9x20 2x20}
    alert_rule_test:
      - {alertname: DecoderBehind, eval_time: 20m, exp_alerts: []}
      - alertname: DecoderBehind
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a is 4 checkpoints behind the trainer."}

  - name: rejected
    interval: 1m
    input_series:
      - {series: 'decoder_checkpoints_rejected{instance="a"}', values: 1x12}
      - {series: 'decoder_checkpoints_rejected{instance="b"}', values: 0x8 1x4}
    alert_rule_test:
      - alertname: DecoderCheckpointRejected
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a cannot use a checkpoint. Its status page says why."}

  - name: lost
    interval: 1m
    input_series:
      - {series: 'decoder_checkpoints_total{instance="a", outcome="lost"}', values: _x70 1x80 2x9}
      - {series: 'decoder_checkpoints_total{instance="b", outcome="lost"}', values: 1x160}
    alert_rule_test:
      - alertname: DecoderCheckpointLost
        eval_time: 75m
        exp_alerts: &lost
          - exp_labels: {severity: warning, instance: a, outcome: lost}
            exp_annotations: {summary: "The trainer deleted a checkpoint before a had scored it."}
      - {alertname: DecoderCheckpointLost, eval_time: 140m, exp_alerts: []}
      - {alertname: DecoderCheckpointLost, eval_time: 155m, exp_alerts: *lost}

  - name: requests slow
    interval: 1m
    input_series:
      - series: 'decoder_request_latency_seconds_bucket{instance="a", subgraph="s", status="OK", le="1.0"}'
        values: 0+980x20
      - series: 'decoder_request_latency_seconds_bucket{instance="a", subgraph="s", status="OK", le="2.5"}'
        values: 0+1000x20
      - series: 'decoder_request_latency_seconds_bucket{instance="a", subgraph="s", status="OK", le="+Inf"}'
        values: 0+1000x20
      - series: 'decoder_request_latency_seconds_bucket{instance="b", subgraph="s", status="OK", le="1.0"}'
        values: 0+995x20
      - series: 'decoder_request_latency_seconds_bucket{instance="b", subgraph="s", status="OK", le="2.5"}'
        values: 0+1000x20
      - series: 'decoder_request_latency_seconds_bucket{instance="b", subgraph="s", status="OK", le="+Inf"}'
        values: 0+1000x20
    alert_rule_test:
      - alertname: DecoderRequestsSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, subgraph: s}
            exp_annotations: {summary: "The p99 of s on a is over a second."}

  - name: request errors
    interval: 1m
    input_series:
      - series: 'decoder_request_latency_seconds_count{instance="a", subgraph="s", status="OK"}'
        values: 0+90x10
      - series: 'decoder_request_latency_seconds_count{instance="a", subgraph="s", status="UNAVAILABLE"}'
        values: 0+10x10
      - series: 'decoder_request_latency_seconds_count{instance="b", subgraph="s", status="INVALID_ARGUMENT"}'
        values: 0+90x10
    alert_rule_test:
      - alertname: DecoderRequestErrors
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, subgraph: s}
            exp_annotations: {summary: "10% of requests for s on a fail."}

  - name: storage errors
    interval: 1m
    input_series:
      - series: 'decoder_storage_errors_total{instance="a"}'
        values: 0+60x20
      - series: 'decoder_storage_errors_total{instance="b"}'
        values: 0 3x20
    alert_rule_test:
      - alertname: DecoderStorageFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a cannot read its run, or write its scores."}

  - name: config refused
    interval: 1m
    input_series:
      - {series: 'decoder_config_refused{instance="a"}', values: 0 1x9}
      - {series: 'decoder_config_refused{instance="b"}', values: 0 1 1 0 1x6}
    alert_rule_test:
      - alertname: DecoderConfigRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a refuses its config file, and serves by the one before."}

  - name: rolled back
    interval: 1m
    input_series:
      - {series: 'decoder_rollout{model="a", state="rolled back", reason="errors"}', values: 1 1}
      - {series: 'decoder_rollout{model="b", state="promoted"}', values: 1 1}
    alert_rule_test:
      - alertname: DecoderRolledBack
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, model: a, state: rolled back, reason: errors}
            exp_annotations: {summary: "A version of a was rolled back for its errors."}
