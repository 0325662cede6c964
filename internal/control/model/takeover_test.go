package model

import (
	"testing"

	"github.com/npid-project/npid/internal/control/store"
)

func TestATakeoverThatCannotBeStoredLeavesTheHolderAlone(t *testing.T) {
	holder, rival := newRig(t), newRig(t)
	holder.settings.Volumes.Exclusive, rival.settings.Volumes.Exclusive = true, true
	d, err := holder.CreateDevice(holder.ctx, holder.pcie("", ""), holder.attachment(0, 0))
	holder.must(err)
	disk, err := holder.host(d).OpenDisk(holder.ctx, 0)
	holder.must(err)

	rival.must(errorOf(rival.CreateDevice(rival.ctx, rival.pcie("", ""), nil)))
	closed, _, err := store.Open(t.TempDir(), store.Keys{})
	rival.must(err)
	rival.must(closed.Close())
	rival.parts.Store = closed
	wanted := holder.attachment(0, 0)
	wanted.takeOver = true
	rival.want(errorOf(rival.Attach(rival.ctx, d.Name, wanted)), Internal, "not open")
	holder.must(disk.WriteAt(holder.ctx, make([]byte, 4096), 0))
}
