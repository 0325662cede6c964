package qmp_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/control/qmp"
	"github.com/npid-project/npid/internal/control/qmp/qmptest"
)

var buses = []qmp.Bus{{Name: "first", Count: 32}, {Name: "second", Count: 32}}

func TestPlugCountsSlotsAcrossBusesAndMayBeRepeated(t *testing.T) {
	qemu := qmptest.Start(t)
	monitor := qmp.New("tcp", qemu.Address, buses, time.Minute)
	for range 2 {
		if err := monitor.Plug(t.Context(), "drive", 42, "/run/drive"); err != nil {
			t.Fatal(err)
		}
	}
	const want = "map[addr:0xa bus:second driver:vfio-user-pci id:drive socket:map[path:/run/drive type:unix] x-msg-timeout:8.64e+07]"
	if got := fmt.Sprint(qemu.Device("drive")); got != want {
		t.Errorf("device_add had %s, want %s", got, want)
	}
	if err := monitor.Plug(t.Context(), "other", monitor.Slots(), "/run/other"); err == nil {
		t.Error("a slot past the last bus was accepted")
	}
}

func TestRefusalCarriesQEMUsWords(t *testing.T) {
	qemu := qmptest.Start(t)
	qemu.RefusePlugs("Bus 'first' not found")
	err := qmp.New("tcp", qemu.Address, buses, time.Minute).Plug(t.Context(), "drive", 0, "/run/drive")
	if err == nil || !strings.Contains(err.Error(), "device_add: Bus 'first' not found") {
		t.Errorf("got %v", err)
	}
}

func TestUnplugWaitsForTheGuest(t *testing.T) {
	qemu := qmptest.Start(t)
	monitor := qmp.New("tcp", qemu.Address, buses, time.Minute)
	if err := monitor.Plug(t.Context(), "drive", 0, "/run/drive"); err != nil {
		t.Fatal(err)
	}
	qemu.HoldUnplugs(true)
	for range 2 { // QEMU refuses the second device_del, which is no failure.
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		if err := monitor.Unplug(ctx, "drive"); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("while the guest holds the device: %v", err)
		}
	}
	qemu.HoldUnplugs(false)
	if err := monitor.Unplug(t.Context(), "drive"); err != nil || qemu.Device("drive") != nil {
		t.Errorf("got %v, and QEMU has %v", err, qemu.Device("drive"))
	}
}

func TestAbsentQEMU(t *testing.T) {
	monitor := qmp.New("unix", filepath.Join(t.TempDir(), "q"), buses, time.Minute)
	if err := monitor.Plug(t.Context(), "drive", 0, "/run/drive"); err == nil {
		t.Error("Plug succeeded")
	}
	if err := monitor.Unplug(t.Context(), "drive"); err != nil {
		t.Errorf("Unplug: %v", err)
	}
}

func TestSilentQEMUTimesOut(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	err = qmp.New("tcp", listener.Addr().String(), buses, 50*time.Millisecond).Plug(t.Context(), "drive", 0, "/run/drive")
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
