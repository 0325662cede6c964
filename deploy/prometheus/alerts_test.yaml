# Run with: promtool test rules alerts_test.yaml
# Each series is healthy for the first ten minutes, and not afterwards.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="npid",instance="card"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidDown, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidDown
        exp_alerts:
          - exp_labels: {severity: "critical", job: "npid", instance: "card"}
            exp_annotations: {summary: "npid does not answer on card, so its hosts' I/O may be stalled. Read journalctl -u npid. Do not stop the service: that takes the hosts' disks away."}
  - interval: 1m
    input_series:
      - {series: 'npid_device_state{device="pf0vf0",state="failed"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidDeviceFailed, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidDeviceFailed
        exp_alerts:
          - exp_labels: {severity: "critical", device: "pf0vf0", state: "failed"}
            exp_annotations: {summary: "Device pf0vf0 has failed, and its host cannot use it. Run npictl status to see why."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_state{device="pf0vf0",volume="v",state="offline"}', values: 0x9 1x10}
      - {series: 'npid_volume_state{device="pf0vf0",volume="v",state="online"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidVolumeUnavailable, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidVolumeUnavailable
        exp_alerts:
          - exp_labels: {severity: "critical", device: "pf0vf0", volume: "v", state: "offline"}
            exp_annotations: {summary: "Volume v is offline, and its host cannot use it. Run npictl status to see why."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_timeouts_total{device="pf0vf0",volume="v"}', values: 0x15 3x4}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidVolumeTimeouts, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidVolumeTimeouts
        exp_alerts:
          - exp_labels: {severity: "critical", device: "pf0vf0", volume: "v"}
            exp_annotations: {summary: "I/O to volume v failed because no path to its target served it in time. npictl volume show gives each path's last error."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_unflushed_losses_total{device="pf0vf0",volume="v"}', values: 0x15 1x4}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidUnflushedWritesAtRisk, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidUnflushedWritesAtRisk
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v"}
            exp_annotations: {summary: "A connection ended before the writes to volume v were flushed. If the target lost power, those writes may be lost, and the host has not been told."}
  - interval: 1m
    input_series:
      - {series: 'npid_path_up{device="pf0vf0",volume="v",path="p"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidPathDown, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidPathDown
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v", path: "p"}
            exp_annotations: {summary: "Volume v has lost its path to p. npictl volume show gives the path's last error."}
  - interval: 1m
    input_series:
      - {series: 'npid_path_reconnects_total{device="pf0vf0",volume="v",path="p"}', values: 0x9 1+1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidPathFlapping, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidPathFlapping
        exp_alerts:
          - exp_labels: {severity: "warning", path: "p"}
            exp_annotations: {summary: "The connection to p has reconnected more than 5 times in 10 minutes. Check the network and the target."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_digest_errors_total{device="pf0vf0",volume="v"}', values: 0x15 2x4}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidDigestErrors, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidDigestErrors
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v"}
            exp_annotations: {summary: "Data of volume v was damaged between the card and the target. npid retries such a command up to 3 times. Check the network."}
  - interval: 1m
    input_series:
      - {series: 'npid_poller_busy_seconds_total{poller="0"}', values: 0+10x9 148+58x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidPollerSaturated, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidPollerSaturated
        exp_alerts:
          - exp_labels: {severity: "warning", poller: "0"}
            exp_annotations: {summary: "Poller 0 (an I/O thread) is over 90% busy. Raise pollers.count, or set rate limits."}
  - interval: 1m
    input_series:
      - {series: 'npid_pool_waits_total{poller="0"}', values: 0x9 5+5x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidPoolExhausted, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidPoolExhausted
        exp_alerts:
          - exp_labels: {severity: "warning", poller: "0"}
            exp_annotations: {summary: "I/O on poller 0 keeps waiting for buffers. Raise pollers.pool_size."}
  - interval: 1m
    input_series:
      - {series: npid_config_fallback, values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidConfigFallback, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidConfigFallback
        exp_alerts:
          - exp_labels: {severity: "critical"}
            exp_annotations: {summary: "npid runs on its last good configuration, and may not start after a reboot. Run npictl status to see why."}
  - interval: 1m
    input_series:
      - {series: npid_unknown_handovers, values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidUnknownHandovers, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidUnknownHandovers
        exp_alerts:
          - exp_labels: {severity: "critical"}
            exp_annotations: {summary: "Hosts wait for devices that the state does not know. Mend state_dir, and reload npid."}
  - interval: 1m
    input_series:
      - {series: npid_log_dropped_lines_total, values: 0x9 5+5x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidLogLinesDropped, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidLogLinesDropped
        exp_alerts:
          - exp_labels: {severity: "warning"}
            exp_annotations: {summary: "npid drops log lines, because its standard error is not read fast enough."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_state{device="pf0vf0",volume="v",state="lost"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidVolumeLost, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidVolumeLost
        exp_alerts:
          - exp_labels: {severity: "critical", device: "pf0vf0", volume: "v", state: "lost"}
            exp_annotations: {summary: "Another card has taken volume v, and its I/O here fails. Stop its user, and detach it."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_state{device="pf0vf0",volume="v",state="held"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidVolumeHeld, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidVolumeHeld
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v", state: "held"}
            exp_annotations: {summary: "Volume v is held, and its host does not see it. Run npictl volume release, or detach it."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_awaits_key_service{device="pf0vf0",volume="v"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidVolumeAwaitsKeyService, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidVolumeAwaitsKeyService
        exp_alerts:
          - exp_labels: {severity: "critical", device: "pf0vf0", volume: "v"}
            exp_annotations: {summary: "Volume v is locked, because its key service has not given its key. Run npictl status to see why."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_oldest_command_seconds{device="pf0vf0",volume="v"}', values: 1x9 20x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidVolumeStalled, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidVolumeStalled
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v"}
            exp_annotations: {summary: "Commands to volume v wait for over 5 s. Look at npictl top, and at its paths in npictl volume show."}
  - interval: 1m
    input_series:
      - {series: 'npid_path_slow{device="pf0vf0",volume="v",path="a:4420"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidPathSlow, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidPathSlow
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v", path: "a:4420"}
            exp_annotations: {summary: "The path of volume v to a:4420 is slow or hung. Disable it, or use the multipath policy latency."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_job_state{device="pf0vf0",volume="v",kind="rekey",state="retrying"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidJobRetrying, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidJobRetrying
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v", kind: "rekey", state: "retrying"}
            exp_annotations: {summary: "The rekey of volume v makes no progress. Run npictl status to see why."}
  - interval: 1m
    input_series:
      - {series: 'npid_volume_job_state{device="pf0vf0",volume="v",kind="move",state="paused"}', values: 0x9 1x70}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidJobPaused, exp_alerts: []}
      - eval_time: 79m
        alertname: NpidJobPaused
        exp_alerts:
          - exp_labels: {severity: "warning", device: "pf0vf0", volume: "v", kind: "move", state: "paused"}
            exp_annotations: {summary: "The move of volume v has been paused for an hour."}
  - interval: 1m
    input_series:
      - {series: 'npid_device_migrating{device="vblk0"}', values: 0x9 1x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidMigrationSlow, exp_alerts: []}
      - eval_time: 49m
        alertname: NpidMigrationSlow
        exp_alerts:
          - exp_labels: {severity: "warning", device: "vblk0"}
            exp_annotations: {summary: "The VM of device vblk0 has been migrating for 30 minutes. Check whether the migration converges."}
  - interval: 1m
    input_series:
      - {series: 'npid_device_host_lost{device="pf0vf0"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidHostLost, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidHostLost
        exp_alerts:
          - exp_labels: {severity: "critical", device: "pf0vf0"}
            exp_annotations: {summary: "The host of device pf0vf0 no longer reads replies, so its disks do not work. Restart the VM."}
  - interval: 1m
    input_series:
      - {series: 'npid_state_in_memory{instance="card"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: NpidStateInMemory, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidStateInMemory
        exp_alerts:
          - exp_labels: {severity: "critical", instance: "card"}
            exp_annotations: {summary: "npid runs on a copy of its state, and refuses changes. Run npictl status to see why."}
  - interval: 1m
    input_series:
      - {series: 'npid_port_filter_attached{interface="eth1"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: NpidPortUnfiltered, exp_alerts: []}
      - eval_time: 19m
        alertname: NpidPortUnfiltered
        exp_alerts:
          - exp_labels: {severity: "warning", interface: "eth1"}
            exp_annotations: {summary: "Storage port eth1 should be filtered, and is not."}
