package sma_test

import (
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/qmp/qmptest"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestSlotIsUsedAgainAndUnsharedMemoryIsReported(t *testing.T) {
	qemu, r := qmptest.Start(t), newRig(t, 1)
	r.Config.QMP = config.QMP{Address: qemu.Address, Buses: []config.Bus{{Name: "a"}}, Timeout: daemontest.Patience}
	r.Start()
	qemu.AddMemory("ram", true)
	qemu.AddMemory("dimm", false)
	for range 2 {
		handle := r.create(nvmeDevice(1, 0, nil))
		status, err := r.Control.GetStatus(t.Context(), &npidv1.GetStatusRequest{})
		must(t, err)
		if len(status.Problems) != 1 || !strings.Contains(status.Problems[0], `"dimm" lacks share=on`) {
			t.Errorf("the problems are %q", status.Problems)
		}
		r.Restart()
		must(t, r.remove(handle))
		if qemu.Device("npid-pf1vf0") != nil {
			t.Error("QEMU still has the device")
		}
	}
}
