// Package qmp hot-plugs vfio-user devices into one QEMU, over its machine protocol.
//
// A QMP socket serves one client at a time, so a Monitor connects for each
// operation and leaves again. Any goroutine may use it.
package qmp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	maxSessionBytes = 4 << 20
	unplugPoll      = 100 * time.Millisecond
)

// Bus is a PCI bus or bridge of the guest, of which the first Count slots are ours.
type Bus struct {
	Name  string
	Count int
}

// Monitor is one QEMU.
type Monitor struct {
	network, address string
	buses            []Bus
	timeout          time.Duration
	turn             *semaphore.Weighted
	unshared         atomic.Value // []string
}

// New returns a monitor that has not connected yet. Each operation may take timeout.
func New(network, address string, buses []Bus, timeout time.Duration) *Monitor {
	return &Monitor{network: network, address: address, buses: buses, timeout: timeout, turn: semaphore.NewWeighted(1)}
}

// Slots is how many slots the buses have together.
func (m *Monitor) Slots() (slots int) {
	for _, bus := range m.buses {
		slots += bus.Count
	}
	return slots
}

// locate counts slots across the buses in order.
func (m *Monitor) locate(index int) (bus string, slot int, err error) {
	slot = index
	for _, bus := range m.buses {
		if slot < bus.Count {
			return bus.Name, slot, nil
		}
		slot -= bus.Count
	}
	return "", 0, fmt.Errorf("slot %d is past the last bus", index)
}

// Plug puts the device at socketPath into a slot, unless QEMU has one of that id.
func (m *Monitor) Plug(ctx context.Context, id string, index int, socketPath string) error {
	bus, slot, err := m.locate(index)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	return m.with(ctx, func(s *session) error {
		if present, err := s.has(id); present || err != nil {
			return err
		}
		drive := NewDrive(socketPath)
		drive.ID, drive.Bus, drive.Addr = id, bus, fmt.Sprintf("%#x", slot)
		return s.execute("device_add", drive, nil)
	})
}

// Has reports whether QEMU has a device. One that is not running has none.
func (m *Monitor) Has(ctx context.Context, id string) (present bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	err = m.with(ctx, func(s *session) (err error) {
		present, err = s.has(id)
		return err
	})
	if notRunning(err) {
		return false, nil
	}
	return present, err
}

func notRunning(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT)
}

// Unplug asks the guest to give a device up, and waits until it has, or QEMU has ended.
func (m *Monitor) Unplug(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	for asked := false; ; asked = true {
		var present bool
		err := m.with(ctx, func(s *session) (err error) {
			if present, err = s.has(id); present && !asked {
				return s.remove(id)
			}
			return err
		})
		switch {
		case notRunning(err), err == nil && !present:
			return nil
		case asked && ctx.Err() != nil:
			return fmt.Errorf("the guest has not released %s: %w", id, ctx.Err())
		case err != nil:
			return err
		}
		select {
		case <-ctx.Done():
		case <-time.After(unplugPoll):
		}
	}
}

// with runs use on a new connection.
func (m *Monitor) with(ctx context.Context, use func(*session) error) (err error) {
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = ctx.Err()
		}
		if err != nil {
			err = fmt.Errorf("QMP at %s: %w", m.address, err)
		}
	}()
	if err := m.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer m.turn.Release(1)
	conn, err := new(net.Dialer).DialContext(ctx, m.network, m.address)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	s := &session{json.NewEncoder(conn), json.NewDecoder(io.LimitReader(conn, maxSessionBytes))}
	var greeting struct{ QMP json.RawMessage }
	if err := s.in.Decode(&greeting); err != nil || greeting.QMP == nil {
		return errors.Join(errors.New("no QMP greeting"), err)
	}
	if err := s.execute("qmp_capabilities", object{}, nil); err != nil {
		return err
	}
	return use(s)
}

type object = map[string]any

type session struct {
	out *json.Encoder
	in  *json.Decoder
}

// refusal is QEMU's answer to a command that failed.
type refusal struct{ Class, Desc string }

func (r *refusal) Error() string { return r.Desc }

func (s *session) execute(command string, arguments, result any) error {
	if err := s.out.Encode(object{"execute": command, "arguments": arguments}); err != nil {
		return fmt.Errorf("%s: %w", command, err)
	}
	for {
		var reply struct {
			Return json.RawMessage
			Error  *refusal
		}
		switch err := s.in.Decode(&reply); {
		case err != nil:
			return fmt.Errorf("%s: %w", command, err)
		case reply.Error != nil:
			return fmt.Errorf("%s: %w", command, reply.Error)
		case reply.Return == nil: // An event.
		case result == nil:
			return nil
		default:
			return json.Unmarshal(reply.Return, result)
		}
	}
}

// has asks the object tree, since query-pci misses what is behind a bridge that the guest has not numbered.
func (s *session) has(id string) (bool, error) {
	type property struct{ Name string }
	var children []property
	err := s.execute("qom-list", object{"path": "/machine/peripheral"}, &children)
	return slices.Contains(children, property{id}), err
}

func (s *session) remove(id string) error {
	err := s.execute("device_del", object{"id": id}, nil)
	if r, ok := errors.AsType[*refusal](err); ok && (r.Class == "DeviceNotFound" || strings.Contains(r.Desc, "already in the process of unplug")) {
		return nil
	}
	return err
}
