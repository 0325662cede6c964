# Prometheus alert rules. They expect npid's scrape job to be named "npid".
groups:
  - name: npid
    rules:
      - alert: NpidDown
        expr: up{job="npid"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "npid does not answer on {{ $labels.instance }}, so its hosts' I/O may be stalled. Read journalctl -u npid. Do not stop the service: that takes the hosts' disks away."
      - alert: NpidDeviceFailed
        expr: npid_device_state{state="failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Device {{ $labels.device }} has failed, and its host cannot use it. Run npictl status to see why."
      - alert: NpidVolumeUnavailable
        expr: npid_volume_state{state=~"offline|locked"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Volume {{ $labels.volume }} is {{ $labels.state }}, and its host cannot use it. Run npictl status to see why."
      - alert: NpidVolumeTimeouts
        expr: increase(npid_volume_timeouts_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "I/O to volume {{ $labels.volume }} failed because no path to its target served it in time. npictl volume show gives each path's last error."
      - alert: NpidUnflushedWritesAtRisk
        expr: increase(npid_volume_unflushed_losses_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A connection ended before the writes to volume {{ $labels.volume }} were flushed. If the target lost power, those writes may be lost, and the host has not been told."
      - alert: NpidPathDown
        expr: npid_path_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Volume {{ $labels.volume }} has lost its path to {{ $labels.path }}. npictl volume show gives the path's last error."
      - alert: NpidPathFlapping
        expr: max without (device, volume) (increase(npid_path_reconnects_total[10m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "The connection to {{ $labels.path }} has reconnected more than 5 times in 10 minutes. Check the network and the target."
      - alert: NpidDigestErrors
        expr: increase(npid_volume_digest_errors_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Data of volume {{ $labels.volume }} was damaged between the card and the target. npid retries such a command up to 3 times. Check the network."
      - alert: NpidPollerSaturated
        expr: rate(npid_poller_busy_seconds_total[3m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Poller {{ $labels.poller }} (an I/O thread) is over 90% busy. Raise pollers.count, or set rate limits."
      - alert: NpidPoolExhausted
        expr: rate(npid_pool_waits_total[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "I/O on poller {{ $labels.poller }} keeps waiting for buffers. Raise pollers.pool_size."
      - alert: NpidConfigFallback
        expr: npid_config_fallback == 1
        labels: {severity: critical}
        annotations:
          summary: "npid runs on its last good configuration, and may not start after a reboot. Run npictl status to see why."
      - alert: NpidUnknownHandovers
        expr: npid_unknown_handovers > 0
        labels: {severity: critical}
        annotations:
          summary: "Hosts wait for devices that the state does not know. Mend state_dir, and reload npid."
      - alert: NpidLogLinesDropped
        expr: increase(npid_log_dropped_lines_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "npid drops log lines, because its standard error is not read fast enough."
