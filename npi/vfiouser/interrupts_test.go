package vfiouser

import (
	"math"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

const assignTrigger = irqDataEventFD | irqActionTrigger

func TestVectorsFollowTheirEventFDs(t *testing.T) {
	d := startDaemon(t, Options{})
	q := d.attach(t).enable()
	first, second, errorFD := newEventFD(t), newEventFD(t), newEventFD(t)
	q.must(commandSetIRQs, irqBody(irqDataNone|irqActionTrigger, irqMSIX, 0, 0)) // It is off already.
	q.must(commandSetIRQs, irqBody(assignTrigger, irqMSIX, 0, 1))                // as QEMU begins
	q.must(commandSetIRQs, irqBody(assignTrigger, irqMSIX, 0, 1), first)
	q.must(commandSetIRQs, irqBody(assignTrigger, irqError, 0, 1), errorFD)
	equal(t, "whether an empty queue signalled", signalled(first), false)

	for range 3 {
		q.complete()
		equal(t, "whether a completion signalled", signalled(first), true)
	}
	q.must(commandSetIRQs, irqBody(assignTrigger, irqMSIX, 0, 1), second)
	equal(t, "whether a new eventfd heard of the unread completions", signalled(second), true)

	d.restart(t, func() {})
	q.register(nvme.RegCSTS)
	equal(t, "whether a successor signalled them again", signalled(second), true)
	q.complete()
	equal(t, "whether the new eventfd is in use", signalled(second), true)

	for _, off := range [][]byte{irqBody(assignTrigger, irqMSIX, 0, 1), irqBody(irqDataNone|irqActionTrigger, irqMSIX, 0, 0)} {
		q.acknowledge()
		q.must(commandSetIRQs, irqBody(assignTrigger, irqMSIX, 0, 1), second)
		q.must(commandSetIRQs, off)
		q.complete()
		d.restart(t, func() {})
		q.complete()
		equal(t, "whether any eventfd was signalled", signalled(first) || signalled(second) || signalled(errorFD), false)
	}
}

func TestINTxMasksItselfAndFiresAgainWhileHigh(t *testing.T) {
	d := startDaemon(t, Options{})
	q := d.attach(t).enable()
	trigger, resample := newEventFD(t), newEventFD(t)
	unmask := irqBody(irqDataNone|irqActionUnmask, irqINTx, 0, 1)
	fires := func() { eventually(t, "an interrupt", func() bool { return signalled(trigger) }) }
	q.must(commandSetIRQs, irqBody(assignTrigger, irqINTx, 0, 1), trigger)

	q.complete()
	fires()
	q.complete()
	equal(t, "whether it fired while masked", signalled(trigger), false)
	q.must(commandSetIRQs, unmask)
	fires()

	q.must(commandSetIRQs, irqBody(irqDataEventFD|irqActionUnmask, irqINTx, 0, 1), resample)
	d.restart(t, func() {})
	_, err := unix.Write(resample, le.AppendUint64(nil, 1))
	check(t, err)
	fires()

	q.acknowledge()
	q.must(commandSetIRQs, unmask)
	equal(t, "whether it fired while low", signalled(trigger), false)

	q.must(commandRegionWrite, access(regionBAR0, nvme.RegINTMS, 4, 1))
	q.complete()
	equal(t, "whether it fired under INTMS", signalled(trigger), false)
	q.must(commandRegionWrite, access(regionBAR0, nvme.RegINTMC, 4, 1))
	fires()
}

func fullBlockingEventFD(t *testing.T) int {
	fd := newEventFD(t)
	check(t, unix.SetNonblock(fd, false))
	_, err := unix.Write(fd, le.AppendUint64(nil, math.MaxUint64-1))
	check(t, err)
	return fd
}

func TestFullEventFDDoesNotBlockThePoller(t *testing.T) {
	q := startDaemon(t, Options{}).attach(t).enable()
	q.must(commandSetIRQs, irqBody(assignTrigger, irqMSIX, 0, 1), fullBlockingEventFD(t))
	q.complete()
	q.complete()
}
