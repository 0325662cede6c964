package model

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// toy is a front end with one disk and no NVMe. It panics, once, at the step that panicAt names.
type toy struct {
	disk    *bdev.Disk
	panicAt string
	model   *Model
	onStart func()
}

func (f *toy) reach(step string) {
	if f.panicAt == step {
		f.panicAt = ""
		panic(step)
	}
}

func (f *toy) start(spec *npidv1.DeviceSpec) (started, error) {
	if f.reach("start"); f.onStart != nil {
		f.onStart()
	}
	return started{spec: spec}, nil
}

func (f *toy) add(_ uint32, _ uuid.UUID, disk *bdev.Disk) error {
	f.reach("add")
	f.disk = disk
	return nil
}

func (f *toy) remove(uint32) {
	if f.reach("remove"); f.disk != nil {
		f.disk.Close()
	}
}

func (f *toy) status() hostStatus            { f.reach("status"); return hostStatus{} }
func (f *toy) changed(uint32)                {}
func (f *toy) close() error                  { f.remove(1); return nil }
func (f *toy) suspend(context.Context) error { return f.close() }

// addToyKind adds a row to the table, which is all that a new front end needs.
func addToyKind(t *testing.T) (*toy, *DeviceRequest) {
	f, kind, before := new(toy), tcpKind, deviceKinds
	kind.handlePrefix, kind.maxVolumes = "toy:", 1
	kind.number = func(name string) int { return strings.Index(name, "toy") }
	kind.merge = func(present, _ *npidv1.DeviceSpec) (*npidv1.DeviceSpec, error) { return present, nil }
	kind.newFrontEnd = func(m *Model, _ store.Device) (frontEnd, error) { f.reach("new"); f.model = m; return f, nil }
	deviceKinds = slices.Concat([]*deviceKind{&kind}, before)
	t.Cleanup(func() { deviceKinds = before })
	spec := &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: new(npidv1.PcieSpec)}}
	return f, &DeviceRequest{name: "toy0", spec: spec}
}

func TestAnotherKindOfDeviceNeedsOnlyARowInTheTable(t *testing.T) {
	f, request := addToyKind(t)
	r := newRig(t)
	d, err := r.CreateDevice(r.ctx, request, r.attachment(0, 0))
	r.must(err)
	r.want(errorOf(r.Attach(r.ctx, d.Name, r.attachment(1, 0))), Exhausted, "limit of 1")
	f.disk = nil
	r.restart()
	if name, _ := ParseHandle("", d.Handle); d.Handle != "toy:toy0" || name != d.Name || f.disk.Info().Blocks == 0 {
		t.Errorf("the device is %v", d)
	}
	r.must(r.Detach(r.ctx, r.id(0), d.Name))
	r.must(r.DeleteDevice(r.ctx, d.Name))
}

func TestRestoredDeviceWritesNothingUntilItHasSaidWhetherItReplays(t *testing.T) {
	f, request := addToyKind(t)
	r := newRig(t)
	r.must(errorOf(r.CreateDevice(r.ctx, request, r.attachment(0, 0))))
	write := func(limit time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		defer cancel()
		return f.disk.Write(ctx, f.model.parts.DataPath.Pollers[0], 0, make([]byte, 4096))
	}
	var early error
	f.onStart = func() { early = write(300 * time.Millisecond) }
	if r.restart(); !errors.Is(early, context.DeadlineExceeded) {
		t.Errorf("a write during the start ended with %v", early)
	}
	r.must(write(time.Minute))
}

func TestPanicLeavesNoLockQuotaOrRecord(t *testing.T) {
	f, request := addToyKind(t)
	r := newRig(t)
	panics := func(step string, devices, volumes int, call func() error) {
		t.Helper()
		func() {
			defer func() {
				if cause := recover(); cause != step {
					t.Fatalf("at %s the panic is %v", step, cause)
				}
			}()
			f.panicAt = step
			r.must(call())
		}()
		for range 2 { // in memory, and then as stored
			records, _ := os.ReadDir(filepath.Join(r.settings.RunDir, "writes"))
			gotDevices, gotVolumes := r.Snapshot()
			got := []int{len(gotDevices), int(r.deviceQuota.used.Load()), len(gotVolumes), int(r.volumeQuota.used.Load()), len(records) - 1}
			if !slices.Equal(got, []int{devices, devices, volumes, volumes, volumes}) {
				t.Errorf("after a panic at %s, devices, their quota, volumes, their quota and intents are %v", step, got)
			}
			for _, key := range []any{request.name, r.id(0)} {
				unlock, err := r.lock(r.ctx, key)
				r.must(err)
				unlock()
			}
			if volumes == 0 {
				// This fails while the fabric still has the volume.
				var undo rollback
				r.must(errorOf(r.connect(r.ctx, r.attachment(0, 0), &undo)))
				undo.run()
			}
			r.restart()
		}
	}
	create := func() error { return errorOf(r.CreateDevice(r.ctx, request, r.attachment(0, 0))) }
	for _, step := range []string{"new", "start", "add"} {
		panics(step, 0, 0, create)
	}
	r.must(errorOf(r.CreateDevice(r.ctx, request, nil)))
	panics("add", 1, 0, create)
	panics("add", 1, 0, func() error { return errorOf(r.Attach(r.ctx, request.name, r.attachment(0, 0))) })
	panics("status", 1, 1, create)
	r.must(r.Detach(r.ctx, r.id(0), ""))
	panics("remove", 0, 0, func() error { return r.DeleteDevice(r.ctx, request.name) })
}
