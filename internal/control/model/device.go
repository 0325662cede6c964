package model

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/store"
)

const uuidNQNPrefix = "nqn.2014-08.org.nvmexpress:uuid:"

// device is some volumes, and the front end through which a host reaches them.
type device struct {
	name    string
	kind    *deviceKind
	number  int
	limiter *bdev.Limiter
	front   frontEnd

	record  store.Device
	volumes map[uint32]*volume // by namespace id

	frontMu  sync.RWMutex // keeps a status query away from a front end that is starting or closing
	frontErr error        // why it could not start
}

func (m *Model) newDevice(record store.Device) (*device, error) {
	kind := kindNamed(record.Name)
	front, err := kind.newFrontEnd(m, record)
	if err != nil {
		return nil, err
	}
	return &device{
		name: record.Name, kind: kind, number: kind.number(record.Name), limiter: newLimiter(record.Limits), front: front,
		record: record, volumes: map[uint32]*volume{},
	}, nil
}

// editDevice changes a device's labels or limits under its lock, and returns the record that is now stored.
func (m *Model) editDevice(ctx context.Context, name string, edit func(*store.Device) error) (store.Device, error) {
	unlock, err := m.lock(ctx, name)
	if err != nil {
		return store.Device{}, err
	}
	defer unlock()
	d, err := m.findDevice(name)
	if err != nil {
		return store.Device{}, err
	}
	record := d.record
	if err = edit(&record); err == nil {
		err = m.commit(store.PutDevice(record))
	}
	if err != nil {
		return store.Device{}, err
	}
	d.limiter.Set(ratesOf(record.Limits))
	m.publish(func() { d.record = record })
	return record, nil
}

func (d *device) start() (started, error) {
	d.frontMu.Lock()
	defer d.frontMu.Unlock()
	outcome, err := d.front.start(d.record.Spec)
	if d.frontErr = err; err != nil {
		return started{}, Errorf(Internal, "start device %s: %v", d.name, err)
	}
	return outcome, nil
}

func (d *device) status() hostStatus {
	d.frontMu.RLock()
	defer d.frontMu.RUnlock()
	status := d.front.status()
	status.failure = cmp.Or(textOf(d.frontErr), status.failure)
	return status
}

func (d *device) stop(how func(frontEnd) error) error {
	d.frontMu.Lock()
	defer d.frontMu.Unlock()
	if err := how(d.front); err != nil {
		return fmt.Errorf("%s: %w", d.name, err)
	}
	return nil
}

func (d *device) plug(ctx context.Context) error {
	if front, ok := d.front.(hotPlugger); ok {
		return front.plug(ctx)
	}
	return nil
}

func (d *device) unplug(ctx context.Context) error {
	if front, ok := d.front.(hotPlugger); ok {
		return front.unplug(ctx)
	}
	return nil
}
