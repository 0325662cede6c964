// Package target starts a whole NVMe/TCP target in one call: pollers, devices
// in memory or files, one subsystem and its ports. A [Target] owns all of these.
package target

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/poller"
)

// DefaultNQN names the subsystem unless Config does.
const DefaultNQN = "nqn.2026-01.org.npid:target"

// Config describes a target. The zero value listens on a free loopback port, and has no namespace.
type Config struct {
	Listen     []string // each "host:port"
	NQN        string
	Hosts      []string    // the NQNs that may connect; default: any
	Namespaces []Namespace // get NSIDs from 1, in order
	Pollers    int
	Spin       time.Duration // as in poller.Config
	Log        *zap.Logger

	InCapsuleBytes int // as in tcptarget.Config
	MaxH2CData     int
}

// Target is a running target.
type Target struct {
	// Namespaces are those of the Config, with every default filled in.
	Namespaces []Namespace
	Subsystem  *nvmf.Subsystem
	Server     *tcptarget.Server
	Ports      []*tcptarget.Port

	pollers  []*poller.Poller
	devices  []bdev.Device
	closing  sync.Once
	closeErr error
}

// Start returns a target that is taking connections.
func Start(config Config) (*Target, error) {
	t := new(Target)
	if err := t.start(config); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *Target) start(config Config) (err error) {
	for _, host := range config.Hosts {
		if err := nvmf.CheckNQN(host); err != nil {
			return fmt.Errorf("host: %w", err)
		}
	}
	t.Subsystem, err = nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: cmp.Or(config.NQN, DefaultNQN), Model: "npid target", Reservations: true})
	if err != nil {
		return err
	}
	for i, ns := range config.Namespaces {
		if err := t.add(uint32(i+1), ns); err != nil {
			return fmt.Errorf("namespace %d: %w", i+1, err)
		}
	}
	for i := range max(config.Pollers, 1) {
		p, err := poller.Start(poller.Config{Index: i, Spin: config.Spin})
		if err != nil {
			return err
		}
		t.pollers = append(t.pollers, p)
	}
	return t.serve(config)
}

func (t *Target) add(nsid uint32, ns Namespace) error {
	device, err := ns.open()
	if err != nil {
		return err
	}
	t.devices = append(t.devices, device)
	ns.UUID = cmp.Or(ns.UUID, uuid.New())
	info := device.Info()
	ns.Bytes, ns.BlockBytes = info.Blocks*uint64(info.BlockBytes), info.BlockBytes
	t.Namespaces = append(t.Namespaces, ns)
	return t.Subsystem.AddDisk(nsid, ns.UUID, bdev.NewDisk(device, bdev.DiskOptions{ReadOnly: ns.ReadOnly, SoleWriter: true}))
}

func (t *Target) serve(config Config) (err error) {
	t.Server, err = tcptarget.NewServer(tcptarget.Config{
		Pollers: t.pollers, Log: config.Log, InCapsuleBytes: config.InCapsuleBytes, MaxH2CData: config.MaxH2CData,
	})
	if err != nil {
		return err
	}
	if err := t.Server.AddSubsystem(t.Subsystem, tcptarget.Access{AnyHost: len(config.Hosts) == 0, Hosts: config.Hosts}); err != nil {
		return err
	}
	addresses := config.Listen
	if len(addresses) == 0 {
		addresses = []string{"127.0.0.1:0"}
	}
	for _, address := range addresses {
		port, err := t.Server.Listen(address)
		if err != nil {
			return err
		}
		t.Ports = append(t.Ports, port)
	}
	return nil
}

// Address is "host:port" of the first port.
func (t *Target) Address() string { return t.Ports[0].Addr().String() }

// NQN is the subsystem's name.
func (t *Target) NQN() string { return t.Subsystem.NQN() }

// Stored returns a copy of some bytes of a namespace in memory, as the target holds them. Its pollers wait meanwhile.
func (t *Target) Stored(nsid uint32, offset, length int) []byte {
	memory, _ := t.devices[nsid-1].(*bdev.Memory)
	var paused, copied sync.WaitGroup
	copied.Add(1)
	defer copied.Done()
	for _, p := range t.pollers {
		paused.Add(1)
		p.Post(func() {
			paused.Done()
			copied.Wait()
		})
	}
	paused.Wait()
	return slices.Clone(memory.Bytes()[offset:][:length])
}

// Close disconnects the hosts, syncs the files and stops. It may be called again.
func (t *Target) Close() error {
	t.closing.Do(func() {
		if t.Server != nil {
			t.Server.Close()
		}
		if t.Subsystem != nil {
			t.Subsystem.Close()
		}
		for _, device := range t.devices {
			t.closeErr = errors.Join(t.closeErr, device.Close(context.Background()))
		}
		for _, p := range t.pollers {
			p.Stop()
		}
	})
	return t.closeErr
}
