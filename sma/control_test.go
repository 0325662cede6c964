package sma_test

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestBadRequestsNameTheirField(t *testing.T) {
	r := start(t, 2)
	device := r.Create(function(0), r.Volume(0)).Name
	defer r.unchanged()(t)

	type spec = npidv1.VolumeSpec
	for words, edit := range map[string]func(*spec){
		"volume.id":                     func(v *spec) { v.Id = "disk" },
		"volume.connection: needs":      func(v *spec) { v.Connection = nil },
		"connection.discovery":          func(v *spec) { v.Connection.Discovery[0] = "127.0.0.1:http" },
		"connection.paths":              func(v *spec) { v.Connection.Subnqn, v.Connection.Paths = "nqn.a", []string{"127.0.0.1:0"} },
		"connection.subnqn":             func(v *spec) { v.Connection.Paths = v.Connection.Discovery },
		"connection.multipath":          func(v *spec) { v.Connection.Multipath = 9 },
		"authentication.host_secret":    func(v *spec) { v.Connection.Authentication = &npidv1.Authentication{} },
		"connection.tls.key":            func(v *spec) { v.Connection.Tls = &npidv1.Tls{} },
		"encryption.key.key:":           func(v *spec) { v.Encryption.Key = nil },
		"volume.encryption.layout":      func(v *spec) { v.Encryption.Layout = 9 },
		"volume.encryption.key_storage": func(v *spec) { v.Encryption.KeyStorage = 9 },
	} {
		volume := r.Volume(1)
		edit(volume)
		want(t, r.attachSpec(device, volume), codes.InvalidArgument, words)
	}
	create := func(pcie *npidv1.PcieSpec) error {
		return errorOf(r.Control.CreateDevice(t.Context(), &npidv1.CreateDeviceRequest{Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: pcie}}}))
	}
	want(t, create(&npidv1.PcieSpec{MaxQueues: 65}), codes.InvalidArgument, "spec.pcie.max_queues")
	want(t, create(&npidv1.PcieSpec{Transport: 9}), codes.InvalidArgument, "spec.pcie.transport")
	want(t, create(&npidv1.PcieSpec{Doorbells: 9}), codes.InvalidArgument, "spec.pcie.doorbells")
	want(t, errorOf(r.Control.SetAccel(t.Context(), &npidv1.SetAccelRequest{Driver: new("fpga")})), codes.InvalidArgument, "driver")
	want(t, errorOf(r.Control.GetStats(t.Context(), &npidv1.GetStatsRequest{Device: "pf1vf0"})), codes.NotFound, "pf1vf0")

	// Unlike SMA, this service does not pass over what a repeat would change.
	want(t, create(&npidv1.PcieSpec{MaxQueues: 3}), codes.AlreadyExists, "max_queues")
	must(t, r.attachSpec(device, r.Volume(0)))
	readOnly := r.Volume(0)
	readOnly.ReadOnly = true
	want(t, r.attachSpec(device, readOnly), codes.AlreadyExists, "other settings")

	// No empty request is a fault of the daemon's.
	for _, method := range npidv1.ControlService_ServiceDesc.Methods {
		err := r.Conn.Invoke(t.Context(), "/npid.v1.ControlService/"+method.MethodName, &npidv1.WatchRequest{}, &npidv1.WatchRequest{})
		if err != nil {
			want(t, err, codes.InvalidArgument, "")
		}
	}
}

func TestSettingsReachTheHost(t *testing.T) {
	r := start(t, 2)
	spec, direct := function(0), r.Volume(0)
	spec.GetPcie().MaxQueues = 3
	direct.ReadOnly = true
	direct.Connection = &npidv1.Connection{Paths: []string{r.Target.Address()}, Subnqn: r.Target.NQN(), Hostnqn: "nqn.tenant", DataDigest: new(false)}
	device := r.Create(spec, direct)
	if hosts := r.Target.Server.Hosts(r.Target.NQN()); !slices.Equal(hosts, []string{"nqn.tenant"}) {
		t.Errorf("the target sees %v", hosts)
	}
	controller := r.Host(device)
	disk, err := controller.OpenDisk(t.Context(), 1)
	must(t, err)
	if controller.MaxQueues() != 3 || disk.WriteAt(t.Context(), make([]byte, 4096), 0) == nil {
		t.Errorf("%d queues, or a write to a read-only volume succeeded", controller.MaxQueues())
	}
	if got := r.device(device.Name); got.State != npidv1.DeviceState_DEVICE_STATE_ACTIVE || got.Queues != 1 {
		t.Errorf("the device is %v", got)
	}

	// Deallocation reaches the target only if the volume allows it.
	for _, allowed := range []bool{false, true} {
		volume := r.Volume(1)
		volume.Deallocate = &allowed
		must(t, r.attachSpec(device.Name, volume))
		disk, err := controller.OpenDisk(t.Context(), 2)
		must(t, err)
		must(t, disk.WriteAt(t.Context(), make([]byte, 4096), 0))
		must(t, disk.Deallocate(t.Context(), 0, 4096))
		if erased := bytes.Equal(r.Target.Stored(2, 0, 4096), make([]byte, 4096)); erased != allowed {
			t.Errorf("allowed is %v, and erased is %v", allowed, erased)
		}
		must(t, r.detach(device.Handle, r.parameters(1).VolumeId))
	}
}

func TestNamespaceIDIsNotReusedUnderAHost(t *testing.T) {
	r := start(t, 3)
	device := r.Create(function(0), r.Volume(0))
	swap := func(out, in int, nsid uint32) {
		t.Helper()
		must(t, r.detach(device.Handle, r.parameters(out).VolumeId))
		must(t, r.attachSpec(device.Name, r.Volume(in)))
		if got := r.volume(in).Nsid; got != nsid {
			t.Errorf("volume %d has the NSID %d, not %d", in, got, nsid)
		}
	}
	swap(0, 1, 1)
	r.Host(device)
	swap(1, 2, 2)
	swap(2, 1, 1)
}

func TestResizeReachesTheHostAndTheStore(t *testing.T) {
	r := start(t, 1)
	device := r.Create(function(0), r.Volume(0))
	controller := r.Host(device)
	larger, err := bdev.NewMemory(4096, 5000)
	must(t, err)
	must(t, r.Target.Subsystem.RemoveNamespace(1))
	must(t, r.Target.Subsystem.AddNamespace(1, r.id(0), larger))
	eventually(t, "the host sees the new size", func() bool {
		namespace, err := controller.Namespace(t.Context(), 1)
		must(t, err)
		return namespace.Blocks == 5000
	})
	must(t, r.Target.Server.RemoveSubsystem(r.Target.NQN()))
	r.Restart()
	if got := r.volume(0).Blocks; got != 5000 {
		t.Errorf("restored with %d blocks", got)
	}
}

func TestLimitsThrottleAndChangeUnderLoad(t *testing.T) {
	for _, scope := range []string{"device", "volume"} {
		t.Run(scope, func(t *testing.T) {
			r := start(t, 1)
			device := r.Create(function(0), r.Volume(0))
			limit := func(bytes uint64) {
				request := &npidv1.SetLimitsRequest{Device: device.Name, Limits: &npidv1.Limits{ReadBytesPerSecond: &bytes}}
				if scope == "volume" {
					request.Device, request.VolumeId = "", device.VolumeIds[0]
				}
				must(t, errorOf(r.Control.SetLimits(t.Context(), request)))
			}
			limit(1)
			r.Restart()
			disk, err := r.Host(device).OpenDisk(t.Context(), 0)
			must(t, err)
			must(t, disk.WriteAt(t.Context(), make([]byte, 1<<20), 0))
			done := make(chan error, 1)
			go func() { done <- disk.ReadAt(t.Context(), make([]byte, 1<<20), 0) }()
			select {
			case err := <-done:
				t.Fatalf("a read of days ended with %v", err)
			case <-time.After(300 * time.Millisecond):
			}
			limit(0)
			must(t, <-done)

			stats, err := r.Control.GetStats(t.Context(), &npidv1.GetStatsRequest{VolumeId: device.VolumeIds[0]})
			must(t, err)
			got := stats.Volumes[0]
			if got.Read.Bytes != 1<<20 || got.Write.Bytes != 1<<20 || len(got.Read.LatencyCounts) != len(stats.LatencyBounds)+1 {
				t.Errorf("the counters are %v", got)
			}
		})
	}
}

func TestPastALimitACallIsRefusedBeforeItConnects(t *testing.T) {
	const most = nvmf.MaxNamespaces
	r := newRig(t, most+2)
	r.Config.Devices.Max, r.Config.Volumes.Max = 2, most+1
	r.Start()
	full, other := r.create(nvmeDevice(0, 0, nil)), r.create(nvmeDevice(1, 0, nil))
	for i := range most {
		must(t, r.attach(full, r.parameters(i)))
	}
	unreachable := r.parameters(most+1, at(listen(t).Addr().String()))
	want(t, r.attach(full, unreachable), codes.ResourceExhausted, "64 volumes")
	want(t, r.tryCreate(nvmeDevice(2, 0, unreachable)), codes.ResourceExhausted, "devices.max")
	want(t, r.tryCreate(nvmeDevice(2, 0, nil)), codes.ResourceExhausted, "devices.max")
	must(t, r.attach(other, r.parameters(most)))
	r.Restart()
	want(t, r.attach(other, unreachable), codes.ResourceExhausted, "volumes.max")

	// A repeat needs no room, and a removal makes some.
	r.create(nvmeDevice(1, 0, r.parameters(most)))
	must(t, r.detach(other, r.parameters(most).VolumeId))
	must(t, r.remove(other))
	r.create(nvmeDevice(2, 0, r.parameters(most+1)))
}

func TestWatchFollowsChanges(t *testing.T) {
	r := start(t, 1)
	device := r.Create(function(0), r.Volume(0))
	ctx, cancel := context.WithTimeout(t.Context(), daemontest.Patience)
	defer cancel()
	stream, err := r.Control.Watch(ctx, &npidv1.WatchRequest{})
	must(t, err)
	type event = *npidv1.WatchResponse
	await := func(matches func(event) bool) {
		t.Helper()
		for {
			got, err := stream.Recv()
			if must(t, err); matches(got) {
				return
			}
		}
	}
	await(func(e event) bool { return proto.Equal(e.GetDevice(), device) })
	await(func(e event) bool { return e.GetVolume().GetState() == npidv1.VolumeState_VOLUME_STATE_ONLINE })
	await(func(e event) bool { return e.GetSynced() != nil })

	r.Host(device)
	await(func(e event) bool { return e.GetDevice().GetState() == npidv1.DeviceState_DEVICE_STATE_ACTIVE })
	must(t, r.Target.Server.RemoveSubsystem(r.Target.NQN()))
	await(func(e event) bool {
		return e.GetVolume().GetState() == npidv1.VolumeState_VOLUME_STATE_OFFLINE && e.GetVolume().GetLastError() != ""
	})
	report, err := r.Control.GetStatus(ctx, &npidv1.GetStatusRequest{})
	must(t, err)
	if !strings.Contains(strings.Join(report.Problems, "\n"), device.VolumeIds[0]+" on pf0vf0 is offline") {
		t.Errorf("the problems are %q", report.Problems)
	}

	must(t, r.detach(device.Handle, r.parameters(0).VolumeId))
	must(t, r.remove(device.Handle))
	await(func(e event) bool { return e.GetDetachedVolume() == device.VolumeIds[0] })
	await(func(e event) bool { return e.GetDeletedDevice() == device.Name })
}

func TestAccelDriverChangesUnderLoad(t *testing.T) {
	r := start(t, 1)
	controller := r.Host(r.Create(function(0), r.Volume(0)))
	done := make(chan error, 1)
	go func() {
		done <- errorOf(workload.Verify(t.Context(), controller, workload.VerifyOptions{Commands: 1000, Range: workload.Range{Length: 1 << 20}}))
	}()
	for i := uint32(0); i < 2 || len(done) == 0; i++ {
		driver, threshold := []string{"lookaside", "inline"}[i%2], i%3*8192
		must(t, errorOf(r.Control.SetAccel(t.Context(), &npidv1.SetAccelRequest{Driver: &driver})))
		got, err := r.Control.SetAccel(t.Context(), &npidv1.SetAccelRequest{ThresholdBytes: &threshold})
		if must(t, err); got.Accel.Driver != driver || got.Accel.ThresholdBytes != threshold {
			t.Fatalf("asked for %s from %d bytes, and got %v", driver, threshold, got)
		}
	}
	must(t, <-done)
}

func TestRefusedHostIsPermissionDenied(t *testing.T) {
	r := start(t, 1)
	must(t, r.Target.Server.SetAccess(r.Target.NQN(), tcptarget.Access{Hosts: []string{"nqn.other"}}))
	volume := r.Volume(0)
	volume.Connection = &npidv1.Connection{Paths: []string{r.Target.Address()}, Subnqn: r.Target.NQN()}
	want(t, r.attachSpec(r.Create(function(0), nil).Name, volume), codes.PermissionDenied, r.Target.Address())
}

func TestAttachSaysWhyATargetCannotBeUsed(t *testing.T) {
	r := start(t, 1)
	device, volume := r.Create(function(0), nil), r.Volume(0)
	volume.Connection.Authentication = &npidv1.Authentication{HostSecret: daemontest.HostSecret, ControllerSecret: daemontest.ControllerSecret}
	want(t, r.attachSpec(device.Name, volume), codes.PermissionDenied, "")
	volume.Connection = &npidv1.Connection{Discovery: []string{hangingUp(t)}}
	want(t, r.attachSpec(device.Name, volume), codes.Unavailable, "unreachable")
}
