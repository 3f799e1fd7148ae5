# Prometheus alert rules for crossdock.
# `critical` is for waking someone: messages do not move, or were lost. `warning` can wait for the morning.
# After a change: promtool test rules alerts.test.yml
groups:
  # The site judges itself, by the rule of `crossdock status`, which also gives each problem's cause and next step.
  # An error is critical. A problem that an operator has acknowledged has no series, so its alert ends.
  - name: crossdock-problems
    rules:
      - alert: CrossdockPublishersBlocked
        expr: crossdock_problem_messages{code="blocked"}
        for: 1m
        labels: &by-severity
          severity: '{{ if eq $labels.severity "warning" }}warning{{ else }}critical{{ end }}'
        annotations:
          summary: "Site {{ $labels.site }} makes publishers wait, for lack of disk or memory"
      - alert: CrossdockDiskLow
        expr: crossdock_problem_messages{code="disk-low"}
        for: 2m
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.site }} will soon block publishers, for lack of disk"
      - alert: CrossdockConnectionsNearLimit
        expr: crossdock_problem_messages{code=~"connections|descriptors"}
        for: 1m
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.site }} is near its limit of connections or descriptors, or at it"
      - alert: CrossdockRouteFileRefused
        expr: crossdock_problem_messages{code="routes-refused"}
        for: 5m
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.site }} refused its route file, and may not start again with it"
      - alert: CrossdockCertificateExpiring
        expr: crossdock_problem_messages{code="certificate"}
        labels: *by-severity
        annotations:
          summary: "The certificate of {{ $labels.name }} at site {{ $labels.site }} has under 14 days left"
      - alert: CrossdockStoreStuck
        expr: crossdock_problem_messages{code="store-stuck"}
        for: 1m
        labels: *by-severity
        annotations:
          summary: "The store of site {{ $labels.site }} commits nothing, so nothing is confirmed"
      - alert: CrossdockStoreProblem
        expr: crossdock_problem_messages{code="store"}
        for: 2m
        labels: *by-severity
        annotations:
          summary: "The store of site {{ $labels.site }} reports a problem"
      - alert: CrossdockLinkDown
        expr: crossdock_problem_messages{code="link-down"}
        for: 5m
        labels: *by-severity
        annotations:
          summary: "Link {{ $labels.name }} at site {{ $labels.site }} is down"
      - alert: CrossdockBacklogOld
        expr: crossdock_problem_messages{code="link-behind"}
        for: 15m
        labels: *by-severity
        annotations:
          summary: "Link {{ $labels.name }} at site {{ $labels.site }} is far behind"
      - alert: CrossdockLinkLeftPaused
        expr: crossdock_problem_messages{code="link-paused"}
        for: 1h
        labels: *by-severity
        annotations:
          summary: "Link {{ $labels.name }} at site {{ $labels.site }} has been paused for over an hour"
      - alert: CrossdockBufferOverflowing
        expr: crossdock_problem_messages{code=~"link-overflow|site-overflow"}
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.site }} has dropped {{ $value }} messages that waited for {{ $labels.name }}"
      - alert: CrossdockMessagesParked
        expr: crossdock_problem_messages{code=~"parked|site-parked"}
        for: 5m
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.site }} knows of {{ $value }} parked messages, at {{ $labels.name }}"
      - alert: CrossdockDeadLetters
        expr: crossdock_problem_messages{code="dead-letters"}
        for: 15m
        labels: *by-severity
        annotations:
          summary: "Queue {{ $labels.name }} at site {{ $labels.site }} holds {{ $value }} dead letters"
      - alert: CrossdockDedupCutShort
        expr: crossdock_problem_messages{code="dedup-cut-short"}
        for: 15m
        labels: *by-severity
        annotations:
          summary: "The dedup of {{ $labels.name }} at site {{ $labels.site }} forgets ids early; raise max_ids"
      - alert: CrossdockPeerAway
        expr: crossdock_problem_messages{code="site-away"}
        for: 15m
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.name }} is not connected to site {{ $labels.site }}, where {{ $value }} messages wait for it"
      - alert: CrossdockPeerBacklogOld
        expr: crossdock_problem_messages{code="site-behind"}
        for: 15m
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.name }} is far behind with {{ $value }} messages to or from site {{ $labels.site }}"
      - alert: CrossdockReaderMissedMessages
        expr: crossdock_problem_messages{code="reader-missed"}
        labels: *by-severity
        annotations:
          summary: "Stream {{ $labels.name }} at site {{ $labels.site }} removed {{ $value }} messages that a reader had not read"
      - alert: CrossdockMessagesDropped
        expr: crossdock_problem_messages{code="dropped"}
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.site }} has dropped {{ $value }} messages: {{ $labels.name }}"
      # Every other problem, also those that a later version adds.
      - alert: CrossdockProblem
        expr: crossdock_problem_messages{code!~"blocked|disk-low|connections|descriptors|routes-refused|certificate|store-stuck|store|link-down|link-behind|link-paused|link-overflow|site-overflow|parked|site-parked|dead-letters|dedup-cut-short|site-away|site-behind|reader-missed|dropped"}
        for: 5m
        labels: *by-severity
        annotations:
          summary: "Site {{ $labels.site }} has the problem {{ $labels.code }} {{ $labels.name }}; see crossdock status"

  # What a site cannot tell of itself: that it is gone, and trends.
  - name: crossdock-outside
    rules:
      # By site and not by `up`, since a standby node serves no metrics and a failover changes the instance.
      - alert: CrossdockSiteDown
        expr: group by (site) (last_over_time(crossdock_info[1d])) unless group by (site) (crossdock_info)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No node of site {{ $labels.site }} answers"
      - alert: CrossdockNotScraped
        expr: absent_over_time(crossdock_info[1d])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No crossdock site is scraped, so no other alert can fire"
      - alert: CrossdockRestarting
        expr: max by (site) (changes(process_start_time_seconds[30m]) and on (job, instance, site) crossdock_info) > 2
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} has restarted {{ $value }} times in 30 minutes"
      - alert: CrossdockDiskFilling
        expr: predict_linear(crossdock_disk_free_bytes[1h], 4 * 3600) < crossdock_disk_floor_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At this rate site {{ $labels.site }} will block publishers within four hours"
      - alert: CrossdockReplicationLost
        expr: max by (site) (crossdock_store_copies) < 2 and max by (site) (max_over_time(crossdock_store_copies[1d])) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A confirm at site {{ $labels.site }} now means one copy only"
