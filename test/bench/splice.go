package main

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// zeroCopyMinBytes is the smallest batch of reads that the target sends by reference.
	zeroCopyMinBytes = 32 << 10
	// pinnedHeaderBytes is far more than the headers of all that a host can have outstanding.
	pinnedHeaderBytes = 64 << 10
)

// splicer sends pages to a socket through a pipe, without a copy. With a copy, the target would be the bottleneck
// of a read run.
type splicer struct {
	pipe     [2]int
	buffered int
	headers  [pinnedHeaderBytes]byte // a ring, since the kernel reads them later
	used     int
}

func (c *connection) spliceVectors() (err error) {
	if c.splicer == nil {
		c.splicer = new(splicer)
		if err = unix.Pipe2(c.splicer.pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err == nil {
			_, err = unix.FcntlInt(uintptr(c.splicer.pipe[0]), unix.F_SETPIPE_SZ, 4*targetSendBytes)
		}
	}
	l, total := c.splicer, 0
	for i := range c.vectors {
		v := &c.vectors[i]
		if total += int(v.Len); i%2 == 0 { // Headers and data alternate.
			v.Base = l.keep(unsafe.Slice(v.Base, v.Len))
		}
	}
	if err == nil {
		l.buffered, err = unix.Vmsplice(l.pipe[1], c.vectors, unix.SPLICE_F_NONBLOCK)
	}
	if err != nil || l.buffered < total {
		c.err = errors.Join(c.err, errors.New("target: a batch does not go into its pipe"), err)
		return c.err
	}
	return l.flush(c.fd)
}

func (l *splicer) keep(header []byte) *byte {
	if l.used+len(header) > len(l.headers) {
		l.used = 0
	}
	kept := &l.headers[l.used]
	l.used += copy(l.headers[l.used:], header)
	return kept
}

func (l *splicer) hasBuffered() bool { return l != nil && l.buffered > 0 }

func (l *splicer) flush(socket int) error {
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(l.pipe[0]), 0, uintptr(socket), 0, uintptr(l.buffered), unix.SPLICE_F_NONBLOCK)
	sent, err := transferred(n, errno)
	l.buffered -= sent
	return err
}

func (l *splicer) close() {
	if l != nil {
		unix.Close(l.pipe[0])
		unix.Close(l.pipe[1])
	}
}
