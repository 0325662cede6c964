package sma_test

import (
	"bytes"
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/poller"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	online = npidv1.VolumeState_VOLUME_STATE_ONLINE
	locked = npidv1.VolumeState_VOLUME_STATE_LOCKED
)

func TestRestartKeepsIdentitiesAndWaitsForNoTarget(t *testing.T) {
	r := start(t, 3)
	device := r.Create(function(0), r.Volume(0))
	must(t, r.attachSpec(device.Name, r.Volume(1)))
	must(t, r.attachSpec(device.Name, r.Volume(2)))
	must(t, r.detach(device.Handle, r.parameters(1).VolumeId))
	if other := r.Create(function(1), nil); other.Serial == device.Serial || other.Nqn == device.Nqn {
		t.Errorf("two devices are %v and %v", device, other)
	}
	serial, asBefore := r.Host(device).Identity().SN, r.unchanged()

	must(t, r.Target.Server.RemoveSubsystem(r.Target.NQN()))
	r.Restart()
	asBefore(t)
	controller := r.Host(device)
	namespace, err := controller.Namespace(t.Context(), 3)
	must(t, err)
	if controller.Identity().SN != serial || namespace.UUID != r.id(2) || namespace.Bytes() != 4<<20 || r.volume(2).State == online {
		t.Errorf("the host sees %v in %q", namespace.UUID, controller.Identity().SN)
	}
	must(t, r.Target.Server.AddSubsystem(r.Target.Subsystem, tcptarget.Access{AnyHost: true}))
	r.awaitState(2, online)
}

func (r rig) unlock(index int, key string) error {
	return errorOf(r.Control.UnlockVolume(r.t.Context(), &npidv1.UnlockVolumeRequest{
		VolumeId: r.id(index).String(), Key: &npidv1.Key{Key: key, Key2: daemontest.Key2},
	}))
}

func TestVolumeWithoutAStoredKeyWaitsLocked(t *testing.T) {
	r := newRig(t, 2)
	r.Config.Keys.Storage = "none"
	device := r.Start().Create(function(0), r.Volume(0))
	disk, err := r.Host(device).OpenDisk(t.Context(), 1)
	must(t, err)
	written := bytes.Repeat([]byte("kept"), 1024)
	must(t, disk.WriteAt(t.Context(), written, 0))

	for _, open := range []func(key string) error{
		func(key string) error { return r.unlock(0, key) },
		func(key string) error {
			volume := r.parameters(0)
			volume.Crypto.Key = []byte(key)
			return r.attach(device.Handle, volume)
		},
	} {
		r.Restart()
		controller := r.Host(device)
		want(t, open(otherKey), codes.InvalidArgument, "not those")
		if active, err := controller.ActiveNamespaces(t.Context()); err != nil || len(active) != 0 || r.volume(0).State != locked {
			t.Errorf("the host sees %v, %v of %v", active, err, r.volume(0))
		}
		must(t, open(daemontest.Key))
		must(t, open(daemontest.Key))
		disk, err := controller.OpenDisk(t.Context(), 1)
		must(t, err)
		read := make([]byte, len(written))
		if must(t, disk.ReadAt(t.Context(), read, 0)); !bytes.Equal(read, written) {
			t.Error("the data changed")
		}
	}

	// A locked volume keeps its place, and can be detached.
	r.Restart()
	if must(t, r.attachSpec(device.Name, r.Volume(1))); r.volume(1).Nsid != 2 {
		t.Error("another volume took its namespace id")
	}
	must(t, r.detach(device.Handle, r.parameters(0).VolumeId))
	want(t, r.unlock(0, daemontest.Key), codes.NotFound, "")
}

func TestLostMasterKeyLocksVolumesOnlyIfAsked(t *testing.T) {
	r := start(t, 2)
	authenticated := r.Volume(1)
	authenticated.Connection.Authentication = &npidv1.Authentication{HostSecret: daemontest.HostSecret}
	device := r.Create(function(0), r.Volume(0))
	must(t, r.attachSpec(device.Name, authenticated))
	r.Stop()
	must(t, os.Remove(filepath.Join(r.Config.StateDir, store.MasterKeyName)))
	r.Config.Keys.LockUnreadable = true
	r.Start()
	if got := r.volume(0); got.State != locked || !strings.Contains(got.LastError, "master key") {
		t.Errorf("the volume is %v", got)
	}
	must(t, r.unlock(0, daemontest.Key))
	want(t, r.unlock(1, daemontest.Key), codes.FailedPrecondition, "secrets")
	must(t, r.attachSpec(device.Name, authenticated))

	r.Config.Keys.LockUnreadable = false
	r.Restart()
	r.awaitState(0, online)
	r.awaitState(1, online)
}

func TestDeviceThatCannotStartStaysUntilItCan(t *testing.T) {
	r := start(t, 1)
	handle := r.create(tcpDevice(r.parameters(0)))
	address := r.device(handle).Spec.GetTcp().Listeners[0]
	r.Stop()
	squatter, err := net.Listen("tcp", address)
	must(t, err)
	defer squatter.Close()
	r.Start()
	if got := r.device(handle); got.State != npidv1.DeviceState_DEVICE_STATE_FAILED || !strings.Contains(got.LastError, "in use") {
		t.Errorf("the device is %v", got)
	}
	squatter.Close()
	r.create(tcpDevice(nil))
	if got := r.device(handle); got.State != npidv1.DeviceState_DEVICE_STATE_WAITING || len(got.VolumeIds) != 1 {
		t.Errorf("the device is %v", got)
	}
}

func TestLeftoversAreDropped(t *testing.T) {
	r := newRig(t, 0)
	r.Options.Store = handover.NewMemory()
	r.Start()
	device := r.Create(function(0), nil)
	r.Stop()
	// As if the daemon had died between forgetting the device and closing it.
	stored, _, err := store.Open(r.Config.StateDir, store.Keys{})
	must(t, err)
	must(t, stored.Commit(store.DeleteDevice(device.Name)))
	must(t, stored.Close())
	r.Restart()
	if left := r.Options.Store.(*handover.Memory).Len(); left != 2 || exists(filepath.Dir(device.Path)) {
		t.Errorf("%d descriptors, or the folder, are left", left)
	}
}

// swallower is a target's device that completes nothing until it is cancelled.
type swallower struct {
	bdev.Device
	took chan struct{}
}

func (s swallower) Open(*poller.Poller) bdev.Channel { return swallowerChannel(s.took) }

type swallowerChannel chan struct{}

func (swallowerChannel) Cancel(r *bdev.Request) { r.Done(nvme.AbortRequested) }
func (swallowerChannel) Close()                 {}
func (c swallowerChannel) Submit(r *bdev.Request) {
	if !r.Op.Modifies() { // An attach reads the first blocks, before the host has written.
		return
	}
	select {
	case c <- struct{}{}:
	default:
	}
}

// stickWrite starts the daemon and leaves a write with the target, under a fence time that no test outlasts.
func (r rig) stickWrite() *npidv1.Device {
	t := r.t
	r.Config.Fabric.Defaults.FenceTime = time.Hour
	memory, err := bdev.NewMemory(4096, 16)
	must(t, err)
	stuck := swallower{memory, make(chan struct{}, 1)}
	must(t, r.Target.Subsystem.RemoveNamespace(1))
	must(t, r.Target.Subsystem.AddNamespace(1, r.id(0), stuck))
	device := r.Start().Create(function(0), r.Volume(0))
	disk, err := r.Host(device).OpenDisk(t.Context(), 1)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() { <-stuck.took; cancel() }()
	if disk.WriteAt(ctx, make([]byte, 4096), 0) == nil {
		t.Fatal("the write completed")
	}
	return device
}

func TestDetachWaitsOutAWriteEvenAcrossARestart(t *testing.T) {
	r := newRig(t, 1)
	device := r.stickWrite()
	briefly := func() context.Context {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		t.Cleanup(cancel)
		return ctx
	}
	for range 3 {
		eventually(t, "the detach has begun", func() bool {
			want(t, errorOf(r.Control.DetachVolume(briefly(), &npidv1.DetachVolumeRequest{VolumeId: device.VolumeIds[0]})), codes.DeadlineExceeded, "")
			return r.volume(0).State == npidv1.VolumeState_VOLUME_STATE_DETACHING
		})
		want(t, errorOf(r.Control.AttachVolume(briefly(), &npidv1.AttachVolumeRequest{Device: device.Name, Volume: r.Volume(0)})), codes.DeadlineExceeded, "")
		want(t, r.remove(device.Handle), codes.FailedPrecondition, "")
		r.Restart()
	}
	r.reboot(2 * time.Hour)
	must(t, r.detach(device.Handle, r.parameters(0).VolumeId))
	must(t, r.remove(device.Handle))
}

// reboot starts the daemon again, as on a machine that has been up for the given time.
func (r rig) reboot(uptime time.Duration) {
	r.Stop()
	must(r.t, os.RemoveAll(r.Config.RunDir))
	r.backdateGeneration(time.Now().Add(-uptime - time.Second))
	r.Options.Uptime = uptime
	r.Start()
}

// backdateGeneration makes it seem that the daemon last started at the given time, under another boot id.
func (r rig) backdateGeneration(at time.Time) {
	path := filepath.Join(r.Config.StateDir, "stamp")
	must(r.t, os.WriteFile(path, []byte("another"), 0o600))
	must(r.t, os.Chtimes(path, at, at))
}

func TestVolumeIsQuiescedWhenItsWriteIntentsAreLost(t *testing.T) {
	for name, c := range map[string]struct {
		lose     func(rig)
		quiesced bool
	}{
		"reboot longer than the fence":  {func(r rig) { r.reboot(2 * time.Hour) }, false},
		"reboot shorter than the fence": {func(r rig) { r.reboot(time.Minute) }, true},
		"container with a boot id of its own": {func(r rig) {
			r.reboot(2 * time.Hour)
			r.Stop()
			must(r.t, os.RemoveAll(r.Config.RunDir))
			r.backdateGeneration(time.Now())
			r.Start()
		}, true},
		"another run folder used meanwhile": {func(r rig) {
			r.reboot(2 * time.Hour)
			first := r.Config.RunDir
			for _, folder := range []string{first + "2", first} {
				r.Stop()
				r.Config.RunDir = folder
				r.Start()
			}
		}, true},
		"run folder removed": {func(r rig) {
			r.reboot(2 * time.Hour)
			r.Stop()
			must(r.t, os.RemoveAll(r.Config.RunDir))
			r.Start()
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, 1)
			r.stickWrite()
			c.lose(r)
			for range 2 {
				if quiesced := r.volume(0).Fences > 0; quiesced != c.quiesced {
					t.Errorf("quiesced is %v", quiesced)
				}
				r.Restart()
			}
		})
	}
}

func TestVolumeIsRestoredQuiescedAfterAWriteWasGivenUp(t *testing.T) {
	r := newRig(t, 1)
	r.stickWrite()
	for range 2 {
		if r.Restart(); r.volume(0).Fences == 0 {
			t.Error("the volume is not quiesced")
		}
	}
}

func TestVolumeIsNotQuiescedAfterACleanStop(t *testing.T) {
	r := newRig(t, 1)
	r.Config.Fabric.Defaults.FenceTime = time.Hour
	disk, err := r.Host(r.Start().Create(function(0), r.Volume(0))).OpenDisk(t.Context(), 1)
	must(t, err)
	must(t, disk.WriteAt(t.Context(), make([]byte, 4096), 0))
	if r.Restart(); r.volume(0).Fences != 0 {
		t.Error("the volume is quiesced")
	}
}

func TestCrashQuiescesAWrittenVolumeUnlessItsHostIsAdopted(t *testing.T) {
	for _, c := range []struct{ hostStays, firstRelease bool }{{true, true}, {true, false}, {false, true}, {false, false}} {
		r := newRig(t, 1)
		r.Options.Store, r.Config.Fabric.Defaults.FenceTime = handover.NewMemory(), time.Hour
		device := r.Start().Create(function(0), r.Volume(0))
		controller := r.Host(device)
		disk, err := controller.OpenDisk(t.Context(), 1)
		must(t, err)
		must(t, disk.WriteAt(t.Context(), make([]byte, 4096), 0))
		if !c.hostStays {
			must(t, controller.Close(t.Context()))
			eventually(t, "the host has gone", func() bool { return r.device(device.Name).State == npidv1.DeviceState_DEVICE_STATE_WAITING })
		}
		// A crash leaves the write intent as it is now, and a clean stop does not.
		prefix := filepath.Join(r.Config.RunDir, "writes", device.VolumeIds[0])
		record, err := os.ReadFile(prefix + ".intent")
		must(t, err)
		r.Stop()
		if c.firstRelease {
			must(t, os.WriteFile(prefix+".written", nil, 0o600))
		} else {
			must(t, os.WriteFile(prefix+".intent", record, 0o600))
		}
		if r.Restart(); (r.volume(0).Fences == 0) != c.hostStays {
			t.Errorf("%+v: the volume has %d fences", c, r.volume(0).Fences)
		}
	}
}
