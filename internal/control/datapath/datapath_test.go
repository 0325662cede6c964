package datapath_test

import (
	"strings"
	"testing"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/datapath"
)

func TestEachPollerIsPinnedToItsCPU(t *testing.T) {
	const absentCPU = 1023
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	c := config.Default()
	for cpu := absentCPU - 1; cpu >= 0 && len(c.Pollers.CPUs) < 2; cpu-- {
		if allowed.IsSet(cpu) {
			c.Pollers.CPUs = append(c.Pollers.CPUs, cpu)
		}
	}
	d, err := datapath.Start(c.Pollers, c.Accel, zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	defer d.Stop()
	for i, cpu := range c.Pollers.CPUs {
		var got unix.CPUSet
		d.Pollers[i].Call(func() { err = unix.SchedGetaffinity(0, &got) })
		if err != nil || got.Count() != 1 || !got.IsSet(cpu) {
			t.Errorf("poller %d may run on %d CPUs, and should on CPU %d alone (%v)", i, got.Count(), cpu, err)
		}
	}

	c.Pollers.CPUs = append(c.Pollers.CPUs, absentCPU)
	if _, err := datapath.Start(c.Pollers, c.Accel, zap.NewNop()); err == nil || !strings.Contains(err.Error(), "1023") {
		t.Errorf("a CPU that is not there gave %v", err)
	}
}
