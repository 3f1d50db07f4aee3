# Tests of example/alerts.yml, for `promtool test rules`. They show which alerts fire.
rule_files: [../example/alerts.yml]
tests:
  - name: a dataset's own max_age takes the place of the default
    interval: 1m
    input_series:
      - { series: 'snapsync_node_age_seconds{dataset="daily"}', values: 7200x2 }
      - { series: 'snapsync_node_max_age_seconds{dataset="daily"}', values: 90000x2 }
      - { series: 'snapsync_node_age_seconds{dataset="rates"}', values: 70x2 }
      - { series: 'snapsync_node_max_age_seconds{dataset="rates"}', values: 60x2 }
      - { series: 'snapsync_node_age_seconds{dataset="old"}', values: 700x2 }
      - { series: 'snapsync_node_age_seconds{dataset="young"}', values: 70x2 }
      - { series: 'snapsync_node_age_seconds{dataset="briefly"}', values: 1 1 601 }
    promql_expr_test:
      - expr: count by (alertname, dataset) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="SnapsyncDataIsOld", dataset="old"}', value: 1 }
          - { labels: '{alertname="SnapsyncDataIsOld", dataset="rates"}', value: 1 }

  - name: a hold, failures and a node without data fire for as long as they last
    interval: 1m
    input_series:
      - { series: 'snapsync_collector_held{dataset="held"}', values: 1x60 }
      - { series: 'snapsync_collector_failing{dataset="failing"}', values: 1x60 }
      - { series: 'snapsync_collector_failing{dataset="retried"}', values: 0x58 1 1 }
      - { series: 'snapsync_node_lag_seconds{dataset="behind"}', values: 0+60x60 }
      - { series: 'snapsync_node_ready{instance="misspelled"}', values: 0x60 }
      - { series: 'snapsync_node_ready{instance="starting"}', values: 1x58 0 0 }
    promql_expr_test:
      - expr: count by (alertname, dataset, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - { labels: '{alertname="SnapsyncDataIsHeld", dataset="held"}', value: 1 }
          - { labels: '{alertname="SnapsyncCollectionsFail", dataset="failing"}', value: 1 }
          - { labels: '{alertname="SnapsyncNodeLags", dataset="behind"}', value: 1 }
          - { labels: '{alertname="SnapsyncNodeIsNotReady", instance="misspelled"}', value: 1 }

  - name: rollouts and clients fire only where something lasts
    interval: 1m
    input_series:
      - { series: 'snapsync_node_rollout_delay_seconds{dataset="stuck"}', values: 0+60x15 }
      - { series: 'snapsync_node_rollout_delay_seconds{dataset="baking"}', values: 0x15 }
      - { series: 'snapsync_node_rollout_aborted{dataset="aborted", cause="node_died"}', values: 1x15 }
      - { series: 'snapsync_node_rejecting_clients{dataset="refused"}', values: 2x15 }
      - { series: 'snapsync_node_silent_clients{dataset="crashing"}', values: 1x15 }
      - { series: 'snapsync_node_silent_clients{dataset="restarted"}', values: 0x13 1 1 }
    promql_expr_test:
      - expr: count by (alertname, dataset) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="SnapsyncRolloutIsStuck", dataset="stuck"}', value: 1 }
          - { labels: '{alertname="SnapsyncRolloutWasAborted", dataset="aborted"}', value: 1 }
          - { labels: '{alertname="SnapsyncClientRejectsVersion", dataset="refused"}', value: 1 }
          - { labels: '{alertname="SnapsyncClientsFallSilent", dataset="crashing"}', value: 1 }

  - name: followers that move do not fire, and followers that vanish do
    interval: 1m
    input_series:
      - { series: 'snapsync_node_followers{instance="a"}', values: 10x4 0x25 }
      - { series: 'snapsync_node_followers{instance="b"}', values: 10x4 20x10 3x14 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS)
        eval_time: 14m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="SnapsyncRelaysLoseFollowers"}', value: 1 }

  - name: a slot fires if it keeps much of the log, or if its stream has stopped
    interval: 1m
    input_series:
      - { series: 'snapsync_stream_retained_log_bytes{stream="slow"}', values: 6000000000x30 }
      - { series: 'snapsync_stream_leading{stream="slow"}', values: 1x30 }
      - { series: 'snapsync_stream_retained_log_bytes{stream="stopped"}', values: 100x5 }
      - { series: 'snapsync_stream_leading{stream="stopped"}', values: 1x5 }
    promql_expr_test:
      - expr: count by (alertname, stream) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="SnapsyncSlotKeepsMuchLog", stream="slow"}', value: 1 }
          - { labels: '{alertname="SnapsyncSlotHasNoReader", stream="stopped"}', value: 1 }

  - name: a process fires if it stays down
    interval: 1m
    input_series:
      - { series: 'up{job="snapsync", instance="dead"}', values: 0x5 }
      - { series: 'up{job="snapsync", instance="restarted"}', values: 1x4 0 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="SnapsyncProcessIsDown", instance="dead"}', value: 1 }
