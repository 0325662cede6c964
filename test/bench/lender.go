package main

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// lendBytes is the smallest batch of reads that the target sends by reference.
	lendBytes = 32 << 10
	// lentHeaderBytes is far more than the headers of all that a host can have outstanding.
	lentHeaderBytes = 64 << 10
)

// lender passes pages to a socket through a pipe. Copying them would make the target the limit of a read run.
type lender struct {
	pipe    [2]int
	held    int
	headers [lentHeaderBytes]byte // a ring, since the kernel reads them later
	used    int
}

func (c *connection) lendVectors() (err error) {
	if c.lender == nil {
		c.lender = new(lender)
		if err = unix.Pipe2(c.lender.pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err == nil {
			_, err = unix.FcntlInt(uintptr(c.lender.pipe[0]), unix.F_SETPIPE_SZ, 4*targetSendBytes)
		}
	}
	l, total := c.lender, 0
	for i := range c.vectors {
		v := &c.vectors[i]
		if total += int(v.Len); i%2 == 0 { // Headers and data alternate.
			v.Base = l.keep(unsafe.Slice(v.Base, v.Len))
		}
	}
	if err == nil {
		l.held, err = unix.Vmsplice(l.pipe[1], c.vectors, unix.SPLICE_F_NONBLOCK)
	}
	if err != nil || l.held < total {
		c.err = errors.Join(c.err, errors.New("target: a batch does not go into its pipe"), err)
		return c.err
	}
	return l.flush(c.fd)
}

func (l *lender) keep(header []byte) *byte {
	if l.used+len(header) > len(l.headers) {
		l.used = 0
	}
	kept := &l.headers[l.used]
	l.used += copy(l.headers[l.used:], header)
	return kept
}

func (l *lender) holdsAny() bool { return l != nil && l.held > 0 }

func (l *lender) flush(socket int) error {
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(l.pipe[0]), 0, uintptr(socket), 0, uintptr(l.held), unix.SPLICE_F_NONBLOCK)
	sent, err := transferred(n, errno)
	l.held -= sent
	return err
}

func (l *lender) close() {
	if l != nil {
		unix.Close(l.pipe[0])
		unix.Close(l.pipe[1])
	}
}
