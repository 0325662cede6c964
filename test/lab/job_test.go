//go:build lab

package lab

import (
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// TestRekeyAndMoveUnderLinux has fio verify in a guest while a plaintext volume is moved to a LUKS2 one, and that is rekeyed.
func TestRekeyAndMoveUnderLinux(t *testing.T) {
	target, daemon := rig.StartTargetSized(t, 20<<20, 36<<20), rig.StartDaemon(t, rig.Options{Pollers: 2})
	id, device, rate := target.VolumeIDs[0], daemon.CreateDevice(t, rig.Function(0)), new(uint64(8<<20))
	plain := rig.Volume(id, target.Address)
	plain.Encryption = nil
	daemon.Attach(t, device, plain)
	host := startHost(t, vfioUserDevice(device.GetPath())...)
	disk := host.disk(t, id)
	host.run(t, "head -c 4M /dev/urandom >/tmp/tail; dd if=/tmp/tail of=%s bs=1M seek=16 oflag=direct", disk) // past fio's part
	stop := host.startLoad(t, disk)

	daemon.Move(t, id, rig.LUKSVolume(target.VolumeIDs[1], target.Address, true), rate)
	moved := daemon.AwaitJob(t, id)
	host.awaitWrites(t, disk)
	daemon.Rekey(t, id, rate)
	rekeyed := daemon.AwaitJob(t, id)
	host.awaitWrites(t, disk)
	stop()

	host.run(t, "dd if=%s bs=1M skip=16 iflag=direct | cmp - /tmp/tail", host.disk(t, id))
	if moved.GetSpec().GetRemoteId() != target.VolumeIDs[1] || moved.GetKeyCheck() == rekeyed.GetKeyCheck() {
		t.Errorf("after the move: %v\nafter the rekey: %v", moved, rekeyed)
	}
}
