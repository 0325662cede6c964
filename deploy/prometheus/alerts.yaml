# Prometheus alert rules. They expect npid's scrape job to be named "npid".
groups:
  - name: npid
    rules:
      - alert: NpidDown
        expr: up{job="npid"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "npid does not answer on {{ $labels.instance }}, so its hosts' I/O may be stalled."
      - alert: NpidDeviceFailed
        expr: npid_device_state{state="failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Device {{ $labels.device }} has stopped. npictl status says why."
      - alert: NpidVolumeUnavailable
        expr: npid_volume_state{state=~"offline|locked"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Volume {{ $labels.volume }} is {{ $labels.state }}, and its host cannot use it."
      - alert: NpidVolumeTimeouts
        expr: increase(npid_volume_timeouts_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "I/O to volume {{ $labels.volume }} failed because no path served it in time."
      - alert: NpidUnflushedWritesAtRisk
        expr: increase(npid_volume_unflushed_losses_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A target went away with unflushed writes of volume {{ $labels.volume }}. If it lost power, they are lost."
      - alert: NpidPathDown
        expr: npid_path_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Volume {{ $labels.volume }} has lost its path to {{ $labels.path }}."
      - alert: NpidPathFlapping
        expr: max without (device, volume) (increase(npid_path_reconnects_total[10m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The connection to {{ $labels.path }} keeps breaking."
      - alert: NpidDigestErrors
        expr: increase(npid_volume_digest_errors_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Data of volume {{ $labels.volume }} was damaged on the network, and sent again."
      - alert: NpidPollerSaturated
        expr: rate(npid_poller_busy_seconds_total[3m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Poller {{ $labels.poller }} is over 90% busy. Add pollers, or set limits."
      - alert: NpidPoolExhausted
        expr: rate(npid_pool_waits_total[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "I/O on poller {{ $labels.poller }} keeps waiting for buffers. Raise pollers.pool_size."
