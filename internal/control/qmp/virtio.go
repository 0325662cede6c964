package qmp

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
)

const (
	// reconnectMS is how often QEMU tries a vhost-user socket whose connection the daemon could not hand over.
	reconnectMS  = 200
	virtioDriver = "vhost-user-blk-pci"
)

// VirtioArguments gives QEMU the virtio-blk device at a socket. The device and its chardev both get id.
func VirtioArguments(id, socketPath string, queues uint32) []string {
	return []string{
		"-chardev", fmt.Sprintf("socket,id=%s,path=%s,reconnect-ms=%d", id, strings.ReplaceAll(socketPath, ",", ",,"), reconnectMS),
		"-device", fmt.Sprintf("%s,id=%[2]s,chardev=%[2]s,num-queues=%d", virtioDriver, id, queues),
	}
}

// PlugVirtio is Plug for a vhost-user socket.
func (m *Monitor) PlugVirtio(ctx context.Context, id string, index int, socketPath string, queues uint32) error {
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
		_ = s.removeChardev(id) // If an earlier one stays, adding this one fails.
		socket := object{"addr": object{"type": "unix", "data": object{"path": socketPath}}, "server": false, "reconnect-ms": reconnectMS}
		if err := s.execute("chardev-add", object{"id": id, "backend": object{"type": "socket", "data": socket}}, nil); err != nil {
			return err
		}
		device := object{"driver": virtioDriver, "id": id, "chardev": id, "num-queues": queues, "bus": bus, "addr": fmt.Sprintf("%#x", slot)}
		if err := s.execute("device_add", device, nil); err != nil {
			return errors.Join(err, s.removeChardev(id))
		}
		return nil
	})
}

// UnplugVirtio is Unplug that also removes the device's chardev, which would go on reconnecting.
func (m *Monitor) UnplugVirtio(ctx context.Context, id string) error {
	if err := m.Unplug(ctx, id); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	for ; ; time.Sleep(unplugPoll) { // It is busy until QEMU has freed the device.
		err := m.with(ctx, func(s *session) error { return s.removeChardev(id) })
		if notRunning(err) {
			return nil
		}
		if r, refused := errors.AsType[*refusal](err); !refused || !strings.Contains(r.Desc, "busy") {
			return err
		}
	}
}

func (s *session) removeChardev(id string) error {
	err := s.execute("chardev-remove", object{"id": id}, nil)
	if r, ok := errors.AsType[*refusal](err); ok && strings.Contains(r.Desc, "not found") {
		return nil
	}
	return err
}
