package vfiouser

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/poller"
)

// lingerTime is how long the last message's file stays stored, and so how long after its unmap that holds the host's memory.
const lingerTime = 250 * time.Millisecond

// passedFile tells regular files apart. It is zero for anything else.
type passedFile struct {
	device, inode uint64
	flags         int
}

// lingering is the file of an earlier message, if that is still in the store. Behind a guest IOMMU,
// the same file comes with each of thousands of mappings a second, and is not stored anew for each.
type lingering struct {
	file    passedFile
	timer   *poller.Timer
	expired bool
}

// identify may block.
func identify(fds []int) passedFile {
	var stat unix.Stat_t
	if len(fds) != 1 || unix.Fstat(fds[0], &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return passedFile{}
	}
	flags, _ := unix.FcntlInt(uintptr(fds[0]), unix.F_GETFL, 0)
	return passedFile{stat.Dev, stat.Ino, flags}
}

// storePassed stores the descriptors that came with the last of n bytes, and only then takes those from the socket.
func (c *connection) storePassed(fds []int, n int) {
	c.passed = fds
	stored, file := c.lingering.file, passedFile{}
	c.offload(func() error {
		if file = identify(fds); file == stored && file != (passedFile{}) {
			return nil
		}
		return c.server.store.putAll(namePassed, 0, fds)
	}, func(err error) {
		if c.lingering.file = file; err == nil {
			c.passedPosition = c.in.position() + uint32(n) - 1
			crash.Point()
			commit.Store32(&c.passedCount, uint32(len(fds)))
			err = c.consume(n)
		}
		if err != nil {
			c.disconnect(err)
		}
	})
}

// dropPassed lets go of a handled message's descriptors, or of one that has lingered long enough.
func (c *connection) dropPassed() {
	fds, l := c.passed, &c.lingering
	c.passed = nil
	commit.Store32(&c.passedCount, 0)
	stored := max(len(fds), 1)
	if l.expired {
		l.file, l.expired = passedFile{}, false
	} else if l.file != (passedFile{}) {
		if stored = 0; !l.timer.IsSet() {
			l.timer.Reset(lingerTime)
		}
	}
	c.offload(func() error {
		closeAll(fds)
		c.server.store.removeAll(namePassed, 0, stored)
		return nil
	}, func(error) {})
}

// closeSurplus closes the copies that peeking has made. Closing a host's file can block, as on FUSE.
func (c *connection) closeSurplus() {
	fds := c.surplus
	c.surplus = nil
	c.offload(func() error {
		closeAll(fds)
		return nil
	}, func(error) {})
}
