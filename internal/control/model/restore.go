package model

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"
)

// unknownFenceTime is for a volume that was stored without one.
const unknownFenceTime = 30 * time.Second

func (v *volume) fenceTime() time.Duration {
	return cmp.Or(v.record.Remote.FenceTime, unknownFenceTime)
}

var errNoKey = errors.New("its key is not stored; unlock it, or attach it again")

// restoreDevice starts a stored device. adopted says that a predecessor left descriptors for it.
func (m *Model) restoreDevice(d *device, adopted bool) {
	unlock, _ := m.lock(m.ctx, d.name) // A detach must not end before it can tell whether the device has a host.
	defer unlock()
	volumes := m.volumesOf(d)
	for _, v := range volumes {
		m.restoreVolume(v, adopted)
		if v.stack != nil { // The device serves before it can say whether it replays.
			defer v.stack.remote.Pause()()
			m.pauseSharer(v)
		}
	}
	outcome, err := d.start()
	if err != nil {
		m.log.Error("a stored device cannot start; create it again to retry", zap.String("device", d.name), zap.Error(d.frontErr))
	}
	for _, v := range volumes {
		if outcome.replays && v.stack != nil {
			continue
		}
		if v.intents.NotReplayed() && v.stack != nil {
			v.stack.remote.Hold()
		}
		m.distrustCopy(v)
	}
}

// restoreVolume opens a volume, or leaves it locked, or carries on with its detach.
func (m *Model) restoreVolume(v *volume, adopted bool) {
	unlock, _ := m.lock(m.ctx, v.id) // Nobody can close the model yet.
	defer unlock()
	m.holdAtStart(v, adopted)
	secrets, err := m.parts.Store.Unseal(v.record.Spec.Id, v.record.Sealed)
	if err == nil && v.record.Spec.Encryption != nil && secrets.Key == "" && (v.record.Detaching || !m.inheritKey(v, &secrets)) {
		err = errNoKey
	}
	// An adopted front end knows which writes were in flight, and fences only those.
	v.intents = m.intents.Recover(v.intentsName(), v.fenceTime(), adopted && err == nil && !v.record.Detaching)
	if left := v.intents.Remaining(); left > 0 {
		v.log.Info("holding I/O until the last process's writes can no longer land", zap.Time("until", time.Now().Add(left)))
	}
	if v.record.Detaching {
		m.busy.Go(func() { m.finishDetach(v) })
		return
	}
	var with credentials
	if err == nil {
		if with, err = parseSecrets(v.record.Spec, secrets); m.inheritDoubt(v) || !adopted {
			m.doubtKey(v, &with)
		}
	}
	if err == nil {
		err = m.reopen(v, with)
	}
	if err != nil {
		m.publish(func() { v.problem = err })
		v.log.Warn("the volume is locked", zap.Error(err))
	}
}

// dropLeftovers clears up after a predecessor that died while making or removing a device.
func (m *Model) dropLeftovers() {
	for _, name := range m.parts.Descriptors.Names("") {
		m.parts.Descriptors.Remove(name)
	}
	entries, _ := os.ReadDir(m.config.RunDir)
	for _, entry := range entries {
		if _, absent := m.findDevice(entry.Name()); absent != nil && !slices.Contains(m.trouble().Reserved, entry.Name()) {
			m.removeFolder(entry.Name())
		}
	}
}
