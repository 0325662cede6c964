package model

import (
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/nvme"
)

const (
	healthInterval = time.Second
	// repeatInterval is the least time between two of a volume's lines about the same kind of trouble.
	repeatInterval = 10 * time.Second
)

// health is a volume's condition at one moment.
type health struct {
	state       remote.State
	cause       error
	failures    uint64
	lastFailure nvme.Status
	slowPaths   map[string]time.Duration
}

// healthLog turns changes in one volume's health into log lines. What it may not say yet, it says later.
type healthLog struct {
	log *zap.Logger

	state   remote.State // as last logged
	since   time.Time
	stateAt [4]time.Time // by severity, of the last line about a turn for the worse

	failures   uint64
	failuresAt time.Time
	failing    bool

	slowPaths map[string]time.Duration
	slowAt    time.Time
}

func (h *healthLog) note(now time.Time, is health) {
	h.noteState(now, is)
	h.noteFailures(now, is)
	h.noteSlowPaths(now, is.slowPaths)
}

// severity leaves out Connecting, which each retry may pass through, and Lost, which has its own line.
var severity = map[remote.State]int{remote.Online: 1, remote.Degraded: 2, remote.Offline: 3}

func (h *healthLog) noteState(now time.Time, is health) {
	if is.state == h.state || severity[is.state] == 0 {
		return
	}
	if severity[is.state] > severity[h.state] {
		if now.Sub(h.stateAt[severity[is.state]]) < repeatInterval {
			return
		}
		h.stateAt[severity[is.state]] = now
	}
	if h.state == remote.Online {
		h.since = now
	}
	switch h.state = is.state; is.state {
	case remote.Offline:
		h.log.Error("volume is offline, so its I/O waits and then fails", zap.Error(is.cause))
	case remote.Degraded:
		h.log.Warn("volume is degraded, and runs on the paths that are left", zap.Error(is.cause))
	default: // A warning, so that whoever filters for the trouble sees its end too.
		h.log.Warn("volume is online again", zap.Duration("after", now.Sub(h.since).Round(time.Second)))
	}
}

func (h *healthLog) noteFailures(now time.Time, is health) {
	switch {
	case now.Sub(h.failuresAt) < repeatInterval:
	case is.failures > h.failures:
		h.log.Error("I/O failed", zap.Uint64("commands", is.failures-h.failures), zap.Stringer("last_status", is.lastFailure))
		h.failures, h.failuresAt, h.failing = is.failures, now, true
	case h.failing && (is.state == remote.Online || is.state == remote.Degraded):
		h.log.Warn("no more I/O has failed")
		h.failing = false
	}
}

func (h *healthLog) noteSlowPaths(now time.Time, slow map[string]time.Duration) {
	if now.Sub(h.slowAt) < repeatInterval {
		return
	}
	for path, latency := range slow {
		if _, known := h.slowPaths[path]; !known {
			h.log.Warn("path is slow", zap.String("path", path), zap.Duration("latency", latency))
			h.slowAt = now
		}
	}
	for path := range h.slowPaths {
		if _, still := slow[path]; !still {
			h.log.Warn("path no longer counts as slow", zap.String("path", path))
			h.slowAt = now
		}
	}
	h.slowPaths = slow
}

// watchedVolume is what watchHealth keeps of a volume that a host can see.
type watchedVolume struct {
	healthLog
	disk   *bdev.Disk
	remote *remote.Volume
	latest health
}

// watchHealth logs for the pollers, which may not. It wakes none of them.
func (m *Model) watchHealth() {
	watched := map[uuid.UUID]*watchedVolume{}
	var changed <-chan struct{}
	for m.sleep(healthInterval) {
		if latest := m.Changed(); latest != changed { // A change of paths is a change of the model.
			changed, watched = latest, m.rewatch(watched)
		}
		now := time.Now()
		for _, w := range watched {
			w.latest.failures, w.latest.lastFailure = w.disk.Failures()
			w.latest.slowPaths = w.remote.SlowPaths()
			w.note(now, w.latest)
		}
	}
}

// rewatch returns the present volumes, with their states read afresh.
func (m *Model) rewatch(before map[uuid.UUID]*watchedVolume) map[uuid.UUID]*watchedVolume {
	watched := map[uuid.UUID]*watchedVolume{}
	m.read(func() {
		for id, v := range m.volumes {
			if v.stack == nil || v.stack.disk == nil || v.record.Detaching {
				continue
			}
			w := before[id]
			if w == nil || w.disk != v.stack.disk {
				log := v.log.With(zap.String("device", v.record.Device))
				w = &watchedVolume{healthLog: healthLog{log: log, state: remote.Online}, disk: v.stack.disk}
			}
			w.remote, watched[id] = v.stack.remote, w
		}
	})
	for _, w := range watched {
		status := w.remote.Status()
		w.latest.state, w.latest.cause = status.State, status.Err
	}
	return watched
}
