package metrics

import (
	"strconv"
	"strings"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/nvmf"
)

var (
	deviceStates = []string{"waiting", "connected", "active", "failed"}
	volumeStates = []string{"online", "degraded", "offline", "locked", "detaching", "lost", "held"}

	buildInfo   = describe("build_info", "version kernel", "The release, and the AES-XTS code chosen for this CPU.")
	deviceCount = describe("devices", "", "Devices.")
	volumeCount = describe("volumes", "", "Volumes.")

	deviceState      = describe("device_state", "device state", "1 for the state that the device is in.")
	deviceQueues     = describe("device_queues", "device", "I/O queues that the host has made.")
	deviceInFlight   = describe("device_commands_in_flight", "device", "Commands fetched and not completed.")
	deviceInterrupts = describe("device_interrupts_total", "device", "Interrupts raised.")
	deviceResets     = describe("device_resets_total", "device", "Controller resets.")
	deviceFailures   = describe("device_failures_total", "device", "Times that the controller stopped with a fatal status.")
	deviceHostLost   = describe("device_host_lost", "device", "1 while a host that no longer reads replies is connected.")
	deviceMigrating  = describe("device_migrating", "device", "1 while the VM of a virtio-blk device is being migrated away.")
	deviceReplayed   = describe("device_replayed_commands_total", "device", "Commands taken over from the previous process.")
	deviceDelays     = describe("device_throttled_total", "device", "Waits imposed by the limits that the device's volumes share.")
	deviceDelayed    = describe("device_throttled_seconds_total", "device", "The length of those waits.")

	volumeState      = describe("volume_state", "device volume state", "1 for the state that the volume is in.")
	volumeSize       = describe("volume_size_bytes", "device volume", "The volume's size.")
	volumeOperations = describe("volume_operations_total", "device volume op", "Commands completed, including those that failed.")
	volumeBytes      = describe("volume_bytes_total", "device volume op", "Bytes of the commands that succeeded.")
	volumeErrors     = describe("volume_errors_total", "device volume op", "Commands that failed.")
	volumeLatency    = describe("volume_latency_seconds", "device volume op", "Time from fetching a command to completing it.")
	volumeWaiting    = describe("volume_wait_seconds_total", "device volume op", "The part of the commands' latency that was spent waiting in npid.")
	volumeAtTarget   = describe("volume_target_seconds_total", "device volume op", "The part that was spent on the network and at the target.")
	volumeDelays     = describe("volume_throttled_total", "device volume", "Waits imposed by the volume's limits, or by its device's.")
	volumeDelayed    = describe("volume_throttled_seconds_total", "device volume", "The length of those waits.")
	volumeRetries    = describe("volume_retries_total", "device volume", "Commands sent to a target again.")
	volumeTimeouts   = describe("volume_timeouts_total", "device volume", "Requests that failed because no path served them in time.")
	volumeDigests    = describe("volume_digest_errors_total", "device volume", "Bad data digests, in either direction.")
	volumeFenced     = describe("volume_fenced_writes_total", "device volume", "Writes fenced because their fate was unknown.")
	volumeFences     = describe("volume_fences", "device volume", "Writes of unknown fate that may still land.")
	volumeUnflushed  = describe("volume_unflushed_losses_total", "device volume", "Connections lost after writes that no flush had covered.")

	pathUp         = describe("path_up", "device volume path", "1 if the path is connected and has the volume.")
	pathANA        = describe("path_ana_info", "device volume path ana_state", "The ANA state of a path that is up.")
	pathReconnects = describe("path_reconnects_total", "device volume path", "Reconnects of the path's connection, which volumes may share.")

	pollerBusy   = describe("poller_busy_seconds_total", "poller", "Time in turns that found work.")
	pollerTurns  = describe("poller_turns_total", "poller", "Turns of the event loop.")
	pollerSleeps = describe("poller_sleeps_total", "poller", "Times that the poller went to sleep.")
	pollerMoves  = describe("poller_queue_moves_total", "poller", "Queues that moved from this poller to a less busy one.")
	pollerStays  = describe("poller_queue_moves_abandoned_total", "poller", "Moves given up because the queue's commands did not end in time.")
	poolLimit    = describe("pool_limit_bytes", "poller", "The most that the buffer pool may hold.")
	poolUsed     = describe("pool_used_bytes", "poller", "Buffers in use.")
	poolPeak     = describe("pool_peak_bytes", "poller", "The most that were ever in use.")
	poolWaits    = describe("pool_waits_total", "poller", "Times that work waited for a buffer.")

	accelSequences  = describe("accel_sequences_total", "poller driver", "Sequences run.")
	accelOperations = describe("accel_operations_total", "poller driver", "Steps of those sequences.")
	accelDropped    = describe("accel_dropped_copies_total", "poller driver", "Copies that a cipher step made needless.")
	accelFallbacks  = describe("accel_fallbacks_total", "poller driver", "Steps that the driver lacks, and software ran.")
	accelBytes      = describe("accel_bytes_total", "poller driver", "Bytes copied or enciphered.")
	accelFailures   = describe("accel_failures_total", "poller driver", "Sequences that failed.")
)

func (s scrape) devices(devices []Device) {
	volumes := 0
	for _, d := range devices {
		s.state(deviceState, deviceStates, d.State, d.Name)
		s.gauge(deviceQueues, float64(d.Host.Queues), d.Name)
		s.gauge(deviceInFlight, float64(d.Host.InFlight), d.Name)
		s.counter(deviceInterrupts, float64(d.Host.Interrupts), d.Name)
		s.counter(deviceResets, float64(d.Host.Resets), d.Name)
		s.counter(deviceFailures, float64(d.Host.Failures), d.Name)
		lost := 0.0
		if d.Host.Lost {
			lost = 1
		}
		s.gauge(deviceHostLost, lost, d.Name)
		if d.Host.Migrating || !s.brief {
			s.gauge(deviceMigrating, one(d.Host.Migrating), d.Name)
		}
		s.counter(deviceReplayed, float64(d.Host.Replayed), d.Name)
		s.counter(deviceDelays, float64(d.Throttling.Delays), d.Name)
		s.counter(deviceDelayed, d.Throttling.Delayed.Seconds(), d.Name)
		s.userLabels(d)
		for _, v := range d.Volumes {
			s.volume(v, d.Name, v.ID)
			volumes++
		}
	}
	s.gauge(deviceCount, float64(len(devices)))
	s.gauge(volumeCount, float64(volumes))
}

func (s scrape) volume(v Volume, labels ...string) {
	s.state(volumeState, volumeStates, v.State, labels...)
	s.job(v.Job, labels...)
	s.waiting(v, labels...)
	s.gauge(volumeSize, float64(v.Bytes), labels...)
	s.counter(volumeDelays, float64(v.Throttling.Delays), labels...)
	s.counter(volumeDelayed, v.Throttling.Delayed.Seconds(), labels...)
	s.counter(volumeRetries, float64(v.Fabric.Retries), labels...)
	s.counter(volumeTimeouts, float64(v.Fabric.Timeouts), labels...)
	s.counter(volumeDigests, float64(v.Fabric.DigestErrors), labels...)
	s.counter(volumeFenced, float64(v.Fabric.FencedWrites), labels...)
	s.gauge(volumeFences, float64(v.Fabric.Fences), labels...)
	s.counter(volumeUnflushed, float64(v.Fabric.UnflushedLosses), labels...)
	for _, path := range v.Fabric.Paths {
		name := strings.ToValidUTF8(path.Name(), "?")
		s.gauge(pathUp, one(path.State == remote.PathLive), append(labels, name)...)
		s.counter(pathReconnects, float64(path.Reconnects), append(labels, name)...)
		s.traffic(path, append(labels, name)...)
		if path.State == remote.PathLive && !s.brief {
			s.gauge(pathANA, 1, append(labels, name, path.ANA.String())...)
		}
	}
	if v.Commands == nil {
		return
	}
	for i := range v.Commands {
		// Few hosts ever send the other kinds, and each costs a histogram.
		if op, stats := nvmf.Operation(i), &v.Commands[i]; op <= nvmf.OperationWrite || stats.Commands > 0 {
			s.operation(stats, append(labels, op.String())...)
		}
	}
	for i := 0; v.Offloads != nil && i < len(v.Offloads); i++ {
		if stats := &v.Offloads[i]; stats.Commands > 0 {
			s.operation(stats, append(labels, bdev.OffloadKind(i).String())...)
		}
	}
}

func (s scrape) operation(stats *nvmf.OperationStats, labels ...string) {
	s.counter(volumeOperations, float64(stats.Commands), labels...)
	s.counter(volumeBytes, float64(stats.Bytes), labels...)
	s.counter(volumeErrors, float64(stats.Errors), labels...)
	if !s.brief {
		s.counter(volumeWaiting, (stats.Time - stats.AtTarget).Seconds(), labels...)
	}
	s.counter(volumeAtTarget, stats.AtTarget.Seconds(), labels...)
	s.latency(volumeLatency, stats, !s.brief, labels)
}

func (s scrape) pollers(pollers []datapath.PollerStats) {
	for i, p := range pollers {
		index := strconv.Itoa(i)
		s.counter(pollerBusy, p.Busy.Seconds(), index)
		s.counter(pollerTurns, float64(p.Turns), index)
		s.counter(pollerSleeps, float64(p.Sleeps), index)
		s.counter(pollerMoves, float64(p.Moves.Moved), index)
		s.counter(pollerStays, float64(p.Moves.Abandoned), index)
		s.gauge(poolLimit, float64(p.Pool.LimitBytes), index)
		s.gauge(poolUsed, float64(p.Pool.UsedBytes), index)
		s.gauge(poolPeak, float64(p.Pool.PeakBytes), index)
		s.counter(poolWaits, float64(p.Pool.Waits), index)
		for _, d := range p.Drivers {
			s.counter(accelSequences, float64(d.Sequences), index, d.Driver)
			s.counter(accelOperations, float64(d.Operations), index, d.Driver)
			s.counter(accelDropped, float64(d.DroppedCopies), index, d.Driver)
			s.counter(accelFallbacks, float64(d.Fallbacks), index, d.Driver)
			s.counter(accelBytes, float64(d.BytesMoved), index, d.Driver)
			s.counter(accelFailures, float64(d.Failures), index, d.Driver)
		}
	}
}
