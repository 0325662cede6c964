package model

import (
	"cmp"
	"context"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func newLimiter(limits store.Limits) *bdev.Limiter {
	limiter := bdev.NewLimiter()
	limiter.Set(ratesOf(limits))
	return limiter
}

func ratesOf(l store.Limits) bdev.Limits {
	return bdev.Limits{
		ReadOps: l.ReadIOPS, WriteOps: l.WriteIOPS, TotalOps: l.TotalIOPS,
		ReadBytes: l.ReadBytes, WriteBytes: l.WriteBytes, TotalBytes: l.TotalBytes,
	}
}

// pairLimits pairs each stored limit with its field in a message.
func pairLimits(l *store.Limits, m *npidv1.Limits) map[*uint64]**uint64 {
	return map[*uint64]**uint64{
		&l.ReadIOPS: &m.ReadIops, &l.WriteIOPS: &m.WriteIops, &l.TotalIOPS: &m.TotalIops,
		&l.ReadBytes: &m.ReadBytesPerSecond, &l.WriteBytes: &m.WriteBytesPerSecond, &l.TotalBytes: &m.TotalBytesPerSecond,
	}
}

func changeLimits(limits store.Limits, change *npidv1.Limits) store.Limits {
	for limit, field := range pairLimits(&limits, change) {
		if *field != nil {
			*limit = **field
		}
	}
	return limits
}

// firstLimits takes nil for none.
func firstLimits(wanted *npidv1.Limits) store.Limits {
	return changeLimits(store.Limits{}, cmp.Or(wanted, new(npidv1.Limits)))
}

func describeLimits(limits store.Limits) *npidv1.Limits {
	message := new(npidv1.Limits)
	for limit, field := range pairLimits(&limits, message) {
		if *limit != 0 {
			*field = limit
		}
	}
	return message
}

// SetLimits changes a volume's limits, or with no id the device's, and returns them all. With an id, the name may be empty.
func (m *Model) SetLimits(ctx context.Context, deviceName string, id uuid.UUID, change *npidv1.Limits) (*npidv1.Limits, error) {
	if id == uuid.Nil {
		return m.limitDevice(ctx, deviceName, change)
	}
	if _, err := m.findDevice(deviceName); err != nil && deviceName != "" {
		return nil, err
	}
	unlock, err := m.lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	v, err := m.findVolume(id)
	switch {
	case err != nil:
		return nil, err
	case v.record.Detaching:
		return nil, Errorf(NotFound, "volume %s is being detached", id)
	case deviceName != "" && deviceName != v.device.name:
		return nil, Invalidf("volume_id", "volume %s is on device %s, not %s", id, v.device.name, deviceName)
	}
	record := v.record
	record.Limits = changeLimits(record.Limits, change)
	if err := m.commit(store.PutVolume(record)); err != nil {
		return nil, err
	}
	v.limiter.Set(ratesOf(record.Limits))
	m.publish(func() { v.record = record })
	m.logWarnings(m.LimitWarnings("", id, describeLimits(record.Limits)), zap.Stringer("volume", id))
	return describeLimits(record.Limits), nil
}

func (m *Model) limitDevice(ctx context.Context, name string, change *npidv1.Limits) (*npidv1.Limits, error) {
	record, err := m.editDevice(ctx, name, func(record *store.Device) error {
		record.Limits = changeLimits(record.Limits, change)
		return nil
	})
	if err != nil {
		return nil, err
	}
	m.logWarnings(m.LimitWarnings(name, uuid.Nil, describeLimits(record.Limits)), zap.String("device", name))
	return describeLimits(record.Limits), nil
}
