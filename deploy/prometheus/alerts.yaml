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
      - alert: NpidVolumeLost
        expr: npid_volume_state{state="lost"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Another card has taken volume {{ $labels.volume }}, and its I/O here fails. Stop its user, and detach it."
      - alert: NpidVolumeHeld
        expr: npid_volume_state{state="held"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Volume {{ $labels.volume }} is held, and its host does not see it. Run npictl volume release, or detach it."
      - alert: NpidVolumeAwaitsKeyService
        expr: npid_volume_awaits_key_service == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Volume {{ $labels.volume }} is locked, because its key service has not given its key. Run npictl status to see why."
      - alert: NpidVolumeStalled
        expr: npid_volume_oldest_command_seconds > 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Commands to volume {{ $labels.volume }} wait for over 5 s. Look at npictl top, and at its paths in npictl volume show."
      - alert: NpidPathSlow
        expr: npid_path_slow == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The path of volume {{ $labels.volume }} to {{ $labels.path }} is slow or hung. Disable it, or use the multipath policy latency."
      - alert: NpidJobRetrying
        expr: npid_volume_job_state{state="retrying"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} of volume {{ $labels.volume }} makes no progress. Run npictl status to see why."
      - alert: NpidJobPaused
        expr: npid_volume_job_state{state="paused"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} of volume {{ $labels.volume }} has been paused for an hour."
      - alert: NpidMigrationSlow
        expr: npid_device_migrating == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The VM of device {{ $labels.device }} has been migrating for 30 minutes. Check whether the migration converges."
      - alert: NpidHostLost
        expr: npid_device_host_lost == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The host of device {{ $labels.device }} no longer reads replies, so its disks do not work. Restart the VM."
      - alert: NpidStateInMemory
        expr: npid_state_in_memory == 1
        labels: {severity: critical}
        annotations:
          summary: "npid runs on a copy of its state, and refuses changes. Run npictl status to see why."
      - alert: NpidPortUnfiltered
        expr: npid_port_filter_attached == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Storage port {{ $labels.interface }} should be filtered, and is not."
