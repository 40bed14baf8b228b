# Prometheus alert rules for topobind's health check. Name this file under rule_files in prometheus.yml.
#
# The metrics come from prometheus=FILE in plugstack.conf, through node_exporter's textfile collector.
# Those of a fire drill have simulated="true", and raise the same alerts.
groups:
  - name: topobind
    rules:
      - alert: TopobindNodeFailed
        expr: topobind_check_verdict{verdict="fail"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has failed its health check"
          description: Run topobind status on the node to see which part is at fault.

      - alert: TopobindNodeWarning
        expr: topobind_finding{verdict="warn", kind!="untested"} == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has a finding of the kind {{ $labels.kind }}"
          description: Jobs still run there. Run topobind status on the node.

      # Three checks in a row could not test a GPU, or none ever has. A node without GPUs has none to test.
      - alert: TopobindNodeUntested
        expr: >-
          max without (kind, part, verdict)
          (topobind_finding{kind="untested"} == 1 or topobind_check_verdict{verdict="untested"} == 1)
          unless on (instance) topobind_gpus == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The health check cannot test the GPUs of {{ $labels.instance }}"
          description: A broken GPU would not be found. Run topobind doctor on the node.

      # The periodic check has stopped, or no check has run for a week, or the node is scraped and the
      # metrics that it had in the last week are gone.
      - alert: TopobindNodeSilent
        expr: >-
          (time() - topobind_check_timestamp_seconds > 6 * 3600 and on (instance) topobind_check_periodic == 1)
          or time() - topobind_check_timestamp_seconds > 7 * 86400
          or (max_over_time(topobind_check_timestamp_seconds[7d])
          unless on (instance) topobind_check_timestamp_seconds
          and on (instance) up == 1)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} no longer reports a health check"
          description: See whether plugstack.conf still has prometheus=, and run topobind doctor on the node.
