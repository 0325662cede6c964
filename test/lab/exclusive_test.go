//go:build lab

package lab

import (
	"strings"
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// TestExclusiveVolumeOnLinux needs a newer kernel than the shared target's.
func TestExclusiveVolumeOnLinux(t *testing.T) {
	t.Setenv("GUEST_KERNEL", "trixie-backports")
	booted, ports, err := startNvmetGuest()
	must(t, err)
	t.Cleanup(booted.stop)
	target := prepareNvmet(t, booted, ports)
	plain, reserved := target.addVolume(t, 4096, 8), target.addVolume(t, 4096, 8)
	target.configfs(t, "cd $subsystem/namespaces/%d; echo 0 >enable; echo 1 >resv_enable; echo 1 >enable", reserved.nsid)
	address := target.listen(t, 1)

	daemon, spec := rig.StartDaemon(t, rig.Options{}), rig.Volume(plain.id, address)
	spec.Exclusive = new(true)
	_, err = daemon.Control.AttachVolume(rig.Context(t), &npidv1.AttachVolumeRequest{Device: daemon.CreateDevice(t, rig.Function(0)).GetName(), Volume: spec})
	if err == nil || !strings.Contains(err.Error(), "resv_enable") {
		t.Errorf("a namespace without reservations gave %v", err)
	}
	rig.CheckExclusive(t, address, target.nqn, reserved.id)
}
