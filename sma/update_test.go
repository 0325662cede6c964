package sma_test

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/qmp/qmptest"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

type change = npidv1.UpdateVolumeRequest

func addresses(all ...string) *npidv1.AddressList { return &npidv1.AddressList{Addresses: all} }

func (r rig) update(request *change) error {
	request.VolumeId = r.id(0).String()
	return errorOf(r.Control.UpdateVolume(r.t.Context(), request))
}

// newPort gives the target one more address.
func (r rig) newPort() string {
	port, err := r.Target.Server.Listen("127.0.0.1:0")
	must(r.t, err)
	return port.Addr().String()
}

func (r rig) direct(paths ...string) *npidv1.VolumeSpec {
	spec := r.Volume(0)
	spec.Connection = &npidv1.Connection{Subnqn: r.Target.NQN(), Paths: paths}
	return spec
}

func (r rig) awaitPaths(states map[string]npidv1.PathState) {
	r.t.Helper()
	eventually(r.t, fmt.Sprint("the paths are ", states), func() bool {
		paths := r.volume(0).Paths
		return len(paths) == len(states) && !slices.ContainsFunc(paths, func(p *npidv1.Path) bool { return states[p.Address] != p.State })
	})
}

const (
	live     = npidv1.PathState_PATH_STATE_LIVE
	disabled = npidv1.PathState_PATH_STATE_DISABLED
)

// keepWriting writes and reads back until stop is called.
func (r rig) keepWriting(device *npidv1.Device) (stop func()) {
	disk, err := r.Host(device).OpenDisk(r.t.Context(), 1)
	must(r.t, err)
	running, cancel := context.WithCancel(r.t.Context())
	outcome := make(chan error, 1)
	go func() {
		var err error
		for round, read := 0, make([]byte, 4096); err == nil && (round == 0 || running.Err() == nil); round++ {
			written := bytes.Repeat([]byte{byte(round)}, len(read))
			if err = disk.WriteAt(r.t.Context(), written, 0); err == nil {
				err = disk.ReadAt(r.t.Context(), read, 0)
			}
			if err == nil && !bytes.Equal(read, written) {
				err = fmt.Errorf("round %d read other data", round)
			}
		}
		outcome <- err
	}()
	return func() {
		cancel()
		must(r.t, <-outcome)
	}
}

func TestUpdateUnderIOIsStored(t *testing.T) {
	r := start(t, 1)
	stop := r.keepWriting(r.Create(function(0), r.Volume(0)))
	a, b := r.newPort(), r.newPort()
	must(t, r.update(&change{Discovery: addresses(), Paths: addresses(a, b), Multipath: npidv1.MultipathPolicy_MULTIPATH_POLICY_ROUND_ROBIN}))
	r.awaitPaths(map[string]npidv1.PathState{a: live, b: live})
	must(t, r.update(&change{Authentication: &npidv1.Authentication{HostSecret: daemontest.HostSecret}}))
	for range 2 {
		must(t, r.update(&change{DisablePaths: []string{a}}))
	}
	stop()

	asBefore := r.unchanged()
	r.Restart()
	asBefore(t)
	r.awaitPaths(map[string]npidv1.PathState{a: disabled, b: live})
	if v := r.volume(0); v.State != online || v.Spec.Connection.Authentication == nil || strings.Contains(v.String(), "DHHC") {
		t.Errorf("the volume is %v", v)
	}
	repeat := r.direct(b, a)
	repeat.Connection.Authentication = &npidv1.Authentication{HostSecret: daemontest.HostSecret}
	must(t, r.attachSpec("pf0vf0", repeat))
	must(t, r.update(&change{EnablePaths: []string{a}, ClearAuthentication: true}))
	r.awaitPaths(map[string]npidv1.PathState{a: live, b: live})
	want(t, r.attachSpec("pf0vf0", repeat), codes.AlreadyExists, "other settings")
}

func TestUpdateThatFailsChangesNothing(t *testing.T) {
	r := start(t, 1)
	own, dead := r.Target.Address(), hangingUp(t)
	stop := r.keepWriting(r.Create(function(0), r.direct(own)))
	lookalike, err := target.Start(target.Config{Namespaces: []target.Namespace{{Bytes: 4 << 20, BlockBytes: 512, UUID: r.id(0)}}})
	must(t, err)
	defer lookalike.Close()
	asBefore := r.unchanged()
	for _, c := range []struct {
		request *change
		code    codes.Code
		words   string
	}{
		{&change{Paths: addresses(dead)}, codes.Unavailable, dead},
		{&change{Paths: addresses(own, dead), Multipath: npidv1.MultipathPolicy_MULTIPATH_POLICY_ROUND_ROBIN}, codes.Unavailable, dead},
		{&change{Discovery: addresses(dead)}, codes.Unavailable, dead},
		{&change{Paths: addresses(lookalike.Address())}, codes.FailedPrecondition, "not the one"},
		{&change{Paths: addresses()}, codes.InvalidArgument, "neither"},
		{&change{Paths: addresses("a b")}, codes.InvalidArgument, "paths"},
		{&change{Multipath: 9}, codes.InvalidArgument, "multipath"},
		{&change{DisablePaths: []string{own}}, codes.FailedPrecondition, "every path is disabled"},
		{&change{DisablePaths: []string{dead}}, codes.NotFound, "no path"},
		{&change{DisablePaths: []string{own}, EnablePaths: []string{own}}, codes.InvalidArgument, "enable_paths"},
		{&change{Authentication: &npidv1.Authentication{ControllerSecret: daemontest.ControllerSecret}}, codes.InvalidArgument, "host_secret"},
		// The target cannot prove itself, and has no TLS.
		{&change{Authentication: &npidv1.Authentication{HostSecret: daemontest.HostSecret, ControllerSecret: daemontest.ControllerSecret}}, codes.PermissionDenied, own},
		{&change{Tls: &npidv1.TlsChange{Key: daemontest.TLSKey}}, codes.Unavailable, "TLS"},
	} {
		want(t, r.update(c.request), c.code, c.words)
		asBefore(t)
	}
	stop()
	r.Restart()
	asBefore(t)
	r.awaitPaths(map[string]npidv1.PathState{own: live})
}

func TestUpdateOfALockedVolume(t *testing.T) {
	r := newRig(t, 1)
	r.Config.Keys.Storage = "none"
	r.Start().Create(function(0), r.Volume(0))
	r.Restart()
	moved := r.newPort()
	want(t, r.update(&change{Paths: addresses(hangingUp(t))}), codes.Unavailable, "")
	want(t, errorOf(r.Control.RescanVolume(t.Context(), &npidv1.RescanVolumeRequest{VolumeId: r.id(0).String()})), codes.FailedPrecondition, "locked")
	must(t, r.update(&change{Discovery: addresses(), Paths: addresses(moved), Authentication: &npidv1.Authentication{HostSecret: daemontest.HostSecret}}))
	r.awaitDisconnected()
	r.Restart()
	r.awaitState(0, locked)
	must(t, r.unlock(0, daemontest.Key))
	r.awaitPaths(map[string]npidv1.PathState{moved: live})
}

func TestRepeatedSMAAttachAddsItsEndpoint(t *testing.T) {
	r := start(t, 1)
	handle := r.create(nvmeDevice(0, 0, r.parameters(0)))
	first, moved := r.Target.Address(), r.newPort()
	r.Target.Ports[0].Close()
	for range 2 {
		must(t, r.attach(handle, r.parameters(0, at(moved))))
	}
	r.keepWriting(r.device(handle))()
	r.Restart()
	if got := r.volume(0).Spec.Connection.Discovery; !slices.Equal(got, []string{first, moved}) {
		t.Errorf("the endpoints are %v", got)
	}

	// Endpoints that are down make room for new ones.
	eventually(t, "discovery is connected", func() bool { return r.volume(0).Discovery[1].State == live })
	for range 32 {
		must(t, r.attach(handle, r.parameters(0, at(hangingUp(t)))))
	}
	if got := r.volume(0).Spec.Connection.Discovery; len(got) != 32 || got[0] != moved {
		t.Errorf("the endpoints are %v", got)
	}
}

func TestRepeatOutlivesAChangeOfDefaults(t *testing.T) {
	r := newRig(t, 2)
	r.Config.Keys.Storage = "none"
	r.Start().Create(function(0), r.Volume(0))
	handle := r.create(nvmeDevice(1, 0, r.parameters(1)))
	r.Stop()
	r.Config.Keys.Storage, r.Config.Fabric.HostNQN, r.Config.Devices.MaxQueues = "wrapped", "nqn.2026-01.example:renamed", 3
	r.Config.Volumes.Layout, r.Config.Volumes.Multipath, r.Config.Volumes.Deallocate = crypto.SPDKSoftware, remote.RoundRobin, true
	r.Start()
	asBefore := r.unchanged()

	set := r.Volume(0)
	set.Deallocate = new(true)
	want(t, r.attachSpec("pf0vf0", set), codes.AlreadyExists, "other settings")
	set = r.Volume(0)
	set.Encryption.Layout = npidv1.TweakLayout_TWEAK_LAYOUT_SPDK_SOFTWARE
	want(t, r.attachSpec("pf0vf0", set), codes.InvalidArgument, "layout")

	r.Create(function(0), r.Volume(0))
	must(t, r.attach(handle, r.parameters(1)))
	r.awaitState(0, online)
	r.awaitState(1, online)
	asBefore(t)
}

func TestRepeatedDeviceIsJudgedByItsOwnTransport(t *testing.T) {
	r := newRig(t, 1)
	r.Config.QMP = config.QMP{Address: qmptest.Start(t).Address, Buses: []config.Bus{{Name: "a"}}, Timeout: daemontest.Patience}
	r.Config.Devices.Transport = config.TransportWindow
	r.Start()
	r.create(nvmeDevice(0, 1, nil))
	r.Stop()
	r.Config.Devices.Transport = config.TransportVFIOUser
	r.Start()
	r.create(nvmeDevice(0, 1, nil))
	want(t, r.tryCreate(nvmeDevice(0, 2, nil)), codes.InvalidArgument, "virtual_id")
}

// growing is a device whose size changes with no event.
type growing struct {
	bdev.Device
	blocks atomic.Uint64
}

func (g *growing) Info() bdev.Info {
	info := g.Device.Info()
	info.Blocks = g.blocks.Load()
	return info
}

func TestRescanAndRepeatFindGrowth(t *testing.T) {
	r := start(t, 1)
	memory, err := bdev.NewMemory(4096, 64)
	must(t, err)
	device := &growing{Device: memory}
	device.blocks.Store(16)
	must(t, r.Target.Subsystem.RemoveNamespace(1))
	must(t, r.Target.Subsystem.AddNamespace(1, r.id(0), device))
	controller := r.Host(r.Create(function(0), r.Volume(0)))
	for _, find := range []func() error{
		func() error {
			return errorOf(r.Control.RescanVolume(t.Context(), &npidv1.RescanVolumeRequest{VolumeId: r.id(0).String()}))
		},
		func() error { return r.attachSpec("pf0vf0", r.Volume(0)) },
		func() error { return r.attach("nvme:pf0vf0", r.parameters(0)) },
	} {
		blocks := device.blocks.Add(16)
		must(t, find())
		namespace, err := controller.Namespace(t.Context(), 1)
		if must(t, err); r.volume(0).Blocks != blocks || namespace.Bytes() != int64(blocks)*4096 {
			t.Errorf("the host sees %d bytes, want %d blocks", namespace.Bytes(), blocks)
		}
	}
}
