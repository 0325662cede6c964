package vfiouser

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

func (c *connection) irqLayout(index uint32) (flags, count uint32) {
	switch index {
	case irqINTx:
		return irqTakesEventFD | irqMaskable | irqAutomasked, 1
	case c.interrupts.vectorIndex:
		return irqTakesEventFD, uint32(c.function.Vectors())
	case irqError: // Never signalled, since that stops a VM. QEMU warns if it is missing.
		return irqTakesEventFD, 1
	}
	return 0, 0
}

func (c *connection) irqInfo(body []byte) {
	index := le.Uint32(body[8:])
	if index >= irqCount {
		c.refuse(fmt.Errorf("no interrupt index %d", index))
		return
	}
	flags, count := c.irqLayout(index)
	c.answer(reply{body: appendUint32s(c.replyBody(), irqInfoBytes, flags, index, count)})
}

// irqRequest is a SET_IRQS message whose range has been checked (vfio-user 0.9, VFIO_USER_DEVICE_SET_IRQS).
type irqRequest struct {
	index        uint32
	start, count int
	data, action uint32
	chosen       []byte // with irqDataBool, one for each interrupt
	fds          []int  // with irqDataEventFD, one for each interrupt or none
}

func (r *irqRequest) chooses(i int) bool { return r.data == irqDataNone || r.chosen[i] != 0 }

func (c *connection) parseSetIRQs(body []byte) (irqRequest, error) {
	flags, index, start, count := le.Uint32(body[4:]), le.Uint32(body[8:]), le.Uint32(body[12:]), le.Uint32(body[16:])
	_, limit := c.irqLayout(index)
	r := irqRequest{
		index: index, start: int(start), count: int(count),
		data: flags & irqDataMask, action: flags &^ irqDataMask,
		chosen: body[setIRQsBytes:], fds: c.fds(),
	}
	maskable := index == irqINTx && (r.action == irqActionMask || r.action == irqActionUnmask)
	switch {
	case index >= irqCount || start > limit || count > limit-start:
		return r, fmt.Errorf("index %d has no %d interrupts from %d on", index, count, start)
	case r.action != irqActionTrigger && !maskable,
		r.data != irqDataNone && r.data != irqDataBool && r.data != irqDataEventFD,
		r.data == irqDataEventFD && r.action == irqActionMask:
		return r, fmt.Errorf("index %d does not take flags %#x", index, flags)
	case r.data == irqDataBool && len(r.chosen) < r.count,
		r.data == irqDataEventFD && len(r.fds) != 0 && len(r.fds) != r.count:
		return r, errors.New("the data does not match the count of interrupts")
	}
	return r, nil
}

func (c *connection) setIRQs(body []byte) {
	r, err := c.parseSetIRQs(body)
	switch {
	case err != nil:
		c.refuse(err)
	case r.data == irqDataNone && r.action == irqActionTrigger && r.count == 0:
		c.disableIRQs(r.index)
	case r.count == 0 || r.index == irqError:
		c.answer(reply{})
	case r.data == irqDataEventFD:
		c.assignEventFDs(r)
	default:
		c.interrupts.act(r)
		c.answer(reply{})
	}
}

func (c *connection) disableIRQs(index uint32) {
	store, interrupts := c.server.store, c.interrupts
	c.offload(func() error {
		switch index {
		case irqINTx:
			store.remove(nameINTx)
			store.remove(nameINTxUnmask)
		case interrupts.vectorIndex:
			store.removeAll(nameVector, 0, len(interrupts.vectors))
		}
		return nil
	}, func(error) {
		interrupts.disable(index)
		c.answer(reply{})
	})
}

// assignEventFDs installs a range of eventfds or, if none came, clears it.
func (c *connection) assignEventFDs(r irqRequest) {
	name := nameVector
	if r.index == irqINTx {
		name = func(int) string { return nameINTx }
		if r.action == irqActionUnmask {
			name = func(int) string { return nameINTxUnmask }
		}
	}
	c.offload(func() error {
		if len(r.fds) == 0 {
			c.server.store.removeAll(name, r.start, r.count)
			return nil
		}
		if err := checkEventFDs(r.fds); err != nil {
			return err
		}
		return c.server.store.putAll(name, r.start, r.fds)
	}, func(err error) {
		if err == nil {
			err = c.interrupts.assign(r)
		}
		c.conclude(err)
	})
}

func checkEventFDs(fds []int) error {
	for _, fd := range fds {
		// Without /proc the kernel still refuses to signal anything else.
		if kind, err := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd)); err == nil && kind != "anon_inode:[eventfd]" {
			return fmt.Errorf("an interrupt's descriptor is no eventfd: %w", unix.EBADF)
		}
	}
	return nil
}
