# Example Prometheus rules. They assume that the nodes are scraped under job="bookcast".
groups:
  - name: bookcast
    rules:
      - alert: BookcastNodeDown
        expr: up{job="bookcast"} == 0 or bookcast_report_age_seconds > 5
        for: 15s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is down or stuck"}
      - alert: BookcastFeedNotCurrent
        expr: bookcast_feed_lag_seconds > 2
        for: 15s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.feed }} is not current at {{ $labels.instance }}"}
      - alert: BookcastNotReady
        expr: bookcast_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has no sound feed"}
      - alert: BookcastStaleInstruments
        expr: bookcast_feed_stale_instruments > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} books of {{ $labels.feed }} are stale at {{ $labels.instance }}"}
      - alert: BookcastNoStandby
        expr: bookcast_feed_standby_ready == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has no ready standby for {{ $labels.feed }}"}
      - alert: BookcastNodeAlert
        expr: bookcast_alerts > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has raised an alert: see bookcast top"}
      - alert: BookcastTradeGaps
        expr: increase(bookcast_trade_gaps_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has reported missing trades"}
      - alert: BookcastSlowHop
        expr: bookcast_latency_seconds{stage=~"hop .*|processing", rank="0.99"} > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "p99 of {{ $labels.stage }} is over 100 ms at {{ $labels.instance }}"}
      - alert: BookcastGrantsProblem
        expr: bookcast_grants_problem > 0
        labels: {severity: critical}
        annotations: {summary: "The grants file at {{ $labels.instance }} is empty, broken or gone: see bookcast top"}
      - alert: BookcastInternalError
        expr: >-
          increase(bookcast_internal_errors_total[10m]) > 0
          or increase(bookcast_following_errors_total[10m]) > 0
          or increase(bookcast_serving_errors_total[10m]) > 0
          or increase(bookcast_untranslatable_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has hit a bug of its own: its log has the traceback"}
      - alert: BookcastLongTurn
        # One long turn shows for up to two minutes, so this takes several.
        expr: bookcast_worst_turn_seconds > 0.25
        for: 3m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps stalling for over 250 ms"}
      - alert: BookcastFollowerStalled
        expr: increase(bookcast_follower_stalls_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A follower of {{ $labels.instance }} has stopped reading"}
      - alert: BookcastSessionLagging
        expr: bookcast_session_lag_seconds > 10
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "An application on {{ $labels.instance }} is over 10 s behind: see bookcast top"}
