//go:build invariants

package tcp

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/npid-project/npid/nvme"
)

// spent is what a write used, now that it has succeeded and all of it is released.
type spent struct {
	queue   *Queue
	command *Command
	slot    *slot
	pdu     *pduBuffer
	buffer  *socketBuffer
	bytes   []byte
}

func completeOneWrite(t *testing.T) spent {
	t.Helper()
	r := newRig(t, shape{inCapsuleBytes: 512})
	r.socket.room = 0
	x := r.submit(nvme.OpWrite, make([]byte, 512))
	r.settle()
	s, p := x.slot, x.slot.capsule
	used := spent{r.queue, &x.Command, s, p, p.buffer, p.buffer.bytes}
	r.socket.room = unlimited
	r.settle()
	r.respond(s.cid, nvme.Success)
	r.wantResult(x, Answered, nvme.Success)
	return used
}

func wantPanic(t *testing.T, want string, bug func()) {
	t.Helper()
	defer func() {
		if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
			t.Errorf("the panic is %q, want %q", got, want)
		}
	}()
	bug()
}

func TestInvariantsCatchUseAfterCompletion(t *testing.T) {
	for name, test := range map[string]struct {
		bug  func(spent)
		want string
	}{
		"finish the command":    {func(u spent) { u.queue.finish(u.command, Result{}) }, "command completed twice"},
		"complete the slot":     {func(u spent) { u.queue.completeIfIdle(u.slot) }, "slot used after release"},
		"give the slot a PDU":   {func(u spent) { u.queue.takePDU(roleSend, u.slot, nil) }, "slot used after release"},
		"free the PDU":          {func(u spent) { u.queue.freePDU(u.pdu) }, "PDU buffer used after release"},
		"run the PDU":           {func(u spent) { u.queue.runSequence(u.pdu) }, "PDU buffer used after release"},
		"complete the sequence": {func(u spent) { u.pdu.done(nil) }, "sequence completed twice"},
		"release the buffer":    {func(u spent) { u.queue.release(u.buffer) }, "socket buffer used after release"},
	} {
		t.Run(name, func(t *testing.T) {
			used := completeOneWrite(t)
			wantPanic(t, test.want, func() { test.bug(used) })
		})
	}
}

func TestInvariantsCatchEarlyRelease(t *testing.T) {
	r := newRig(t, shape{})
	x, cid := r.start(nvme.OpWrite, make([]byte, 512))
	r.socket.room = 0
	unsent := r.submit(nvme.OpFlush, nil)
	r.settle()
	r.ask(cid, 1, 0, 512)
	r.settle()
	wantPanic(t, "the socket needs it", func() { r.queue.freePDU(unsent.slot.capsule) })
	unsent.slot.answered, unsent.slot.unsent = true, 0
	wantPanic(t, "a PDU still to send", func() { r.queue.completeIfIdle(unsent.slot) })
	x.slot.answered = true
	wantPanic(t, "an R2T still to answer", func() { r.queue.completeIfIdle(x.slot) })
}

func TestReleasedBufferIsOverwritten(t *testing.T) {
	used := completeOneWrite(t)
	wantBytes(t, "the released buffer", used.bytes, bytes.Repeat([]byte{freedByte}, len(used.bytes)))
}
