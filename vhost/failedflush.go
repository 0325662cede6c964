package vhost

import (
	"runtime"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/npid-project/npid/handover"
)

// This block is a stored format too. It is not the session's, since a failed flush ends the session.
const (
	nameFailedFlush  = "flush"
	failedFlushMagic = "npidvfls"
	failedFlushTag   = "failed"
)

// failedFlush says that the guest has yet to hear that a flush of ours failed. It is in shared memory, so that a
// poller can clear it for a successor too.
type failedFlush struct{ flag *atomic.Uint32 }

// takeFailedFlush may be called on a poller.
func (d *Device) takeFailedFlush() bool {
	f := d.failedFlush.Load()
	defer runtime.KeepAlive(f)
	return f != nil && f.flag.Swap(0) != 0
}

func (d *Device) noteFailedFlush() {
	if d.failedFlush.Load() == nil {
		d.openFailedFlush(-1, nil)
	}
	d.failedFlush.Load().flag.Store(1)
}

func (d *Device) inheritFailedFlush() {
	fd, ok := d.store.take(nameFailedFlush)
	if !ok {
		return
	}
	defer closeAll(fd)
	if saved, err := handover.ReadSections(fd, failedFlushMagic); err == nil {
		d.openFailedFlush(fd, saved)
	} else { // It was stored because a flush failed.
		d.noteFailedFlush()
	}
}

func (d *Device) openFailedFlush(fd int, saved []handover.Section) {
	f := &failedFlush{new(atomic.Uint32)}
	block, err := handover.OpenBlock(failedFlushMagic, []handover.Section{section[atomic.Uint32](failedFlushTag, 1)}, fd, saved)
	if err == nil {
		f.flag = &handover.Records[atomic.Uint32](block, failedFlushTag)[0]
		runtime.AddCleanup(f, (*handover.Block).Close, block)
		if block.IsNew {
			err = d.store.put(nameFailedFlush, block.FD)
		}
	} else {
		f.flag.Store(1)
	}
	if err != nil {
		d.config.Log.Error("a restart will forget that a flush failed", zap.Error(err))
	}
	d.failedFlush.Store(f)
}
