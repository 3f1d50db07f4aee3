# Prometheus alert rules. Each threshold is a starting point.
groups:
  - name: snapsync-data
    rules:
      # A dataset without its own `max_age` may be ten minutes old.
      - alert: SnapsyncDataIsOld
        expr: >-
          max by (dataset) (
            snapsync_node_age_seconds > snapsync_node_max_age_seconds
            or (snapsync_node_age_seconds > 600 unless snapsync_node_max_age_seconds)
          )
        # A node learns of each check of the source a few seconds late.
        for: 1m
        annotations:
          summary: "{{ $labels.dataset }} has not been checked against its source for too long"
      - alert: SnapsyncDataIsHeld
        expr: snapsync_collector_held == 1
        annotations:
          summary: "A collection of {{ $labels.dataset }} is held, and waits for a person"
      - alert: SnapsyncCollectionsFail
        expr: max by (dataset) (snapsync_collector_failing) == 1
        for: 5m
        annotations:
          summary: "The collections of {{ $labels.dataset }} fail"

  - name: snapsync-nodes
    rules:
      # A process that is down has no metrics, so no other rule fires for it.
      - alert: SnapsyncProcessIsDown
        expr: up{job="snapsync"} == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: SnapsyncNodeIsNotReady
        expr: snapsync_node_ready == 0
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} runs, but lacks the data that it is meant to serve"
      - alert: SnapsyncNodeLags
        expr: snapsync_node_lag_seconds > 60
        annotations:
          summary: "{{ $labels.instance }} cannot reach the newest version of {{ $labels.dataset }}"
      - alert: SnapsyncRedisIsUnreachable
        expr: snapsync_node_redis_reachable == 0
        for: 2m
        annotations:
          summary: "{{ $labels.instance }} does not reach Redis, directly or through its relays"
      - alert: SnapsyncNodeIsNearlyFull
        expr: snapsync_node_memory_bytes / snapsync_node_memory_limit_bytes > 0.7
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} may have no room for a large change"
      - alert: SnapsyncNodeShedsRequests
        expr: rate(snapsync_node_requests_total{status="503"}[5m]) > 1
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} answers 503"

  - name: snapsync-rollouts
    rules:
      - alert: SnapsyncRolloutWasAborted
        expr: snapsync_node_rollout_aborted == 1
        annotations:
          summary: "The rollout of {{ $labels.dataset }} was aborted: {{ $labels.cause }}"
      - alert: SnapsyncRolloutIsStuck
        expr: max by (dataset) (snapsync_node_rollout_delay_seconds) > 600
        annotations:
          summary: "The rollout of {{ $labels.dataset }} has taken ten minutes longer than its bakes"

  - name: snapsync-clients
    rules:
      - alert: SnapsyncClientRejectsVersion
        expr: sum by (dataset) (snapsync_node_rejecting_clients) > 0
        for: 1m
        annotations:
          summary: "A client refuses the newest version of {{ $labels.dataset }}"
      # One crash shows for a minute, so this needs clients that keep crashing.
      - alert: SnapsyncClientsFallSilent
        expr: sum by (dataset) (snapsync_node_silent_clients) > 0
        for: 5m
        annotations:
          summary: "Clients of {{ $labels.dataset }} keep stopping without saying that they leave"

  - name: snapsync-relays
    rules:
      - alert: SnapsyncRelaysFormALoop
        expr: snapsync_node_upstream_loop == 1
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} follows a node that follows it"
      # Followers that move to another relay leave the sum as it is. After a planned scale-down,
      # this fires for up to an hour.
      - alert: SnapsyncRelaysLoseFollowers
        expr: sum(snapsync_node_followers) < max_over_time(sum(snapsync_node_followers)[1h:1m]) / 2
        for: 5m
        annotations:
          summary: "Over half of the nodes behind relays have stopped reporting within an hour"

  - name: snapsync-streams
    rules:
      - alert: SnapsyncRouteLags
        expr: snapsync_stream_normal_lag_seconds > 60
        annotations:
          summary: "The route {{ $labels.stream }}.{{ $labels.route }} is a minute behind"
      - alert: SnapsyncOverflowLaneLags
        expr: snapsync_stream_overflow_lag_seconds > 3600
        annotations:
          summary: "The busiest tenants of {{ $labels.stream }}.{{ $labels.route }} are an hour behind"
      - alert: SnapsyncStreamFails
        expr: snapsync_stream_source_failing == 1 or snapsync_stream_target_failing == 1
        for: 2m
        annotations:
          summary: "The stream {{ $labels.stream }} cannot read its source, or write a target"
      - alert: SnapsyncChangesAreParked
        expr: snapsync_stream_parked > 0
        annotations:
          summary: "The stream {{ $labels.stream }} has changes that wait for a person"
      - alert: SnapsyncSlotKeepsMuchLog
        expr: snapsync_stream_retained_log_bytes > 5e9
        for: 5m
        annotations:
          summary: "The replication slot of {{ $labels.stream }} keeps over 5 GB on PostgreSQL's disk"
      # A stream that has stopped reports nothing, while its slot keeps more and more of the log.
      # After `retire`, this fires for up to a day, so silence it then.
      - alert: SnapsyncSlotHasNoReader
        expr: >-
          max by (stream) (last_over_time(snapsync_stream_retained_log_bytes[1d]))
          unless max by (stream) (snapsync_stream_leading == 1)
        for: 10m
        annotations:
          summary: "No process runs the stream {{ $labels.stream }}: start it, or retire it"
