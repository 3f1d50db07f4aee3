# Prometheus alert rules.
# Set the threshold of SnapsyncDataIsOld to a few times the longest `every` of your datasets.
groups:
  - name: snapsync
    rules:
      - alert: SnapsyncDataIsOld
        expr: snapsync_node_age_seconds > 600
        annotations:
          summary: "{{ $labels.dataset }} has not been checked against its source for ten minutes"
      - alert: SnapsyncNodeLags
        expr: snapsync_node_lag_seconds > 60
        annotations:
          summary: "{{ $labels.instance }} cannot reach the newest version of {{ $labels.dataset }}"
      - alert: SnapsyncRedisIsUnreachable
        expr: snapsync_node_redis_reachable == 0
        for: 2m
      - alert: SnapsyncRolloutWasAborted
        expr: snapsync_node_rollout_aborted == 1
        annotations:
          summary: "The rollout of {{ $labels.dataset }} was aborted: {{ $labels.cause }}"
      - alert: SnapsyncRelaysFormALoop
        expr: snapsync_node_upstream_loop == 1
        for: 1m
      - alert: SnapsyncNodeIsNearlyFull
        expr: snapsync_node_memory_bytes / snapsync_node_memory_limit_bytes > 0.7
        for: 10m
      - alert: SnapsyncNodeShedsRequests
        expr: rate(snapsync_node_requests_total{status="503"}[5m]) > 1
        for: 5m
      - alert: SnapsyncDataIsHeld
        expr: snapsync_collector_held == 1
        annotations:
          summary: "See: snapsync diff {{ $labels.dataset }} --held"
      - alert: SnapsyncCollectionsFail
        expr: increase(snapsync_collector_collections_total{result=~"bad_input|.*_failed"}[15m]) > 2
      - alert: SnapsyncRouteLags
        expr: snapsync_stream_normal_lag_seconds > 60
      - alert: SnapsyncOverflowLaneLags
        expr: snapsync_stream_overflow_lag_seconds > 3600
      - alert: SnapsyncStreamFails
        expr: snapsync_stream_source_failing == 1 or snapsync_stream_target_failing == 1
        for: 2m
      - alert: SnapsyncChangesAreParked
        expr: snapsync_stream_parked > 0
        annotations:
          summary: "See: snapsync parked -c FILE list"
