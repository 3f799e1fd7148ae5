# Each alert fires for the first series of its test, and not for the others.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'crossdock_problem_messages{site="a",severity="error",code="blocked",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="disk-low",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="connections",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="error",code="routes-refused",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="certificate",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="error",code="store-stuck",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="store",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="error",code="link-down",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="link-behind",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="link-paused",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="link-overflow",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="parked",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="dead-letters",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="dedup-cut-short",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="site-away",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="site-behind",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="warning",code="reader-missed",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="error",code="dropped",name="x"}', values: 3x62}
      - {series: 'crossdock_problem_messages{site="a",severity="error",code="stranded",name="x"}', values: 3x62}
      # One that is too brief, and one that has been acknowledged.
      - {series: 'crossdock_problem_messages{site="b",severity="error",code="link-down",name="x"}', values: _x59 0x3}
      - {series: 'crossdock_problem_messages{site="c",severity="error",code="link-down",name="x"}', values: 0x59 stale}
    alert_rule_test:
      - alertname: CrossdockPublishersBlocked
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: blocked, name: x, severity: critical}
            exp_annotations: {summary: "Site a makes publishers wait, for lack of disk or memory"}
      - alertname: CrossdockDiskLow
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: disk-low, name: x, severity: warning}
            exp_annotations: {summary: "Site a will soon block publishers, for lack of disk"}
      - alertname: CrossdockConnectionsNearLimit
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: connections, name: x, severity: warning}
            exp_annotations: {summary: "Site a is near its limit of connections or descriptors, or at it"}
      - alertname: CrossdockRouteFileRefused
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: routes-refused, name: x, severity: critical}
            exp_annotations: {summary: "Site a refused its route file, and may not start again with it"}
      - alertname: CrossdockCertificateExpiring
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: certificate, name: x, severity: warning}
            exp_annotations: {summary: "The certificate of x at site a has under 14 days left"}
      - alertname: CrossdockStoreStuck
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: store-stuck, name: x, severity: critical}
            exp_annotations: {summary: "The store of site a commits nothing, so nothing is confirmed"}
      - alertname: CrossdockStoreProblem
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: store, name: x, severity: warning}
            exp_annotations: {summary: "The store of site a reports a problem"}
      - alertname: CrossdockLinkDown
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: link-down, name: x, severity: critical}
            exp_annotations: {summary: "Link x at site a is down"}
      - alertname: CrossdockBacklogOld
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: link-behind, name: x, severity: warning}
            exp_annotations: {summary: "Link x at site a is far behind"}
      - alertname: CrossdockLinkLeftPaused
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: link-paused, name: x, severity: warning}
            exp_annotations: {summary: "Link x at site a has been paused for over an hour"}
      - alertname: CrossdockBufferOverflowing
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: link-overflow, name: x, severity: warning}
            exp_annotations: {summary: "Site a has dropped 3 messages that waited for x"}
      - alertname: CrossdockMessagesParked
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: parked, name: x, severity: warning}
            exp_annotations: {summary: "Site a knows of 3 parked messages, at x"}
      - alertname: CrossdockDeadLetters
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: dead-letters, name: x, severity: warning}
            exp_annotations: {summary: "Queue x at site a holds 3 dead letters"}
      - alertname: CrossdockDedupCutShort
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: dedup-cut-short, name: x, severity: warning}
            exp_annotations: {summary: "The dedup of x at site a forgets ids early; raise max_ids"}
      - alertname: CrossdockPeerAway
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: site-away, name: x, severity: warning}
            exp_annotations: {summary: "Site x is not connected to site a, where 3 messages wait for it"}
      - alertname: CrossdockPeerBacklogOld
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: site-behind, name: x, severity: warning}
            exp_annotations: {summary: "Site x is far behind with 3 messages to or from site a"}
      - alertname: CrossdockReaderMissedMessages
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: reader-missed, name: x, severity: warning}
            exp_annotations: {summary: "Stream x at site a removed 3 messages that a reader had not read"}
      - alertname: CrossdockMessagesDropped
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: dropped, name: x, severity: critical}
            exp_annotations: {summary: "Site a has dropped 3 messages: x"}
      - alertname: CrossdockProblem
        eval_time: 61m
        exp_alerts:
          - exp_labels: {site: a, code: stranded, name: x, severity: critical}
            exp_annotations: {summary: "Site a has the problem stranded x; see crossdock status"}

  - interval: 1m
    input_series:
      - {series: 'crossdock_info{site="a",instance="1"}', values: 1x5 stale}
      - {series: 'crossdock_info{site="failed-over",instance="2"}', values: 1x5 stale}
      - {series: 'crossdock_info{site="failed-over",instance="3"}', values: _x6 1x10}
    alert_rule_test:
      - alertname: CrossdockSiteDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {site: a, severity: critical}
            exp_annotations: {summary: "No node of site a answers"}

  - interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x12}
    alert_rule_test:
      - alertname: CrossdockNotScraped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No crossdock site is scraped, so no other alert can fire"}

  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{site="a"}', values: 1 2 3 4x4}
      - {series: 'crossdock_info{site="a"}', values: 1x7}
      - {series: 'process_start_time_seconds{site="once"}', values: 1 2x6}
      - {series: 'crossdock_info{site="once"}', values: 1x7}
      - {series: 'process_start_time_seconds{job="other"}', values: 1+1x7}
    alert_rule_test:
      - alertname: CrossdockRestarting
        eval_time: 6m
        exp_alerts:
          - exp_labels: {site: a, severity: warning}
            exp_annotations: {summary: "Site a has restarted 3 times in 30 minutes"}

  - interval: 1m
    input_series:
      - {series: 'crossdock_disk_free_bytes{site="a"}', values: 9000-50x20}
      - {series: 'crossdock_disk_floor_bytes{site="a"}', values: 100x20}
      - {series: 'crossdock_disk_free_bytes{site="slow"}', values: 9000-5x20}
      - {series: 'crossdock_disk_floor_bytes{site="slow"}', values: 100x20}
    alert_rule_test:
      - alertname: CrossdockDiskFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {site: a, severity: warning}
            exp_annotations: {summary: "At this rate site a will block publishers within four hours"}

  - interval: 1m
    input_series:
      - {series: 'crossdock_store_copies{site="a"}', values: 2 2 1x8}
      - {series: 'crossdock_store_copies{site="sqlite"}', values: 1x10}
    alert_rule_test:
      - alertname: CrossdockReplicationLost
        eval_time: 9m
        exp_alerts:
          - exp_labels: {site: a, severity: warning}
            exp_annotations: {summary: "A confirm at site a now means one copy only"}
