//go:build invariants

package remote

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

func wantPanic(t *testing.T, want string, bug func()) {
	t.Helper()
	defer func() {
		if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
			t.Errorf("the panic is %q, want %q", got, want)
		}
	}()
	bug()
}

// The test's goroutine turns the simulation's pollers, so it may call a task itself.
func TestInvariantsCatchMisusedTasks(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.once(nvme.OpWrite, landsAfter(time.Second))
		io := d.start(write(0, 1, 'a'))
		sent := io.Holder.(*task)
		wantPanic(t, "request submitted twice", func() { d.channels[0].Submit(&io.Request) })
		wantPanic(t, "released while", sent.release)

		d.cancel(io)
		d.expect(io, nvme.AbortRequested, 0, 0)
		wantPanic(t, "request completed twice", func() { sent.finish(nvme.Success) })
		wantPanic(t, "released while", sent.release)

		w.run(2 * time.Second)
		wantPanic(t, "task used after release", sent.advance)
		wantPanic(t, "task used after release", sent.release)
		wantPanic(t, "task used after release", func() { sent.commandDone(tcp.Result{}) })

		p.down = true
		w.cut(p)
		w.settle()
		parked := d.start(write(0, 1, 'b')).Holder.(*task)
		wantPanic(t, "command completed twice", func() { parked.commandDone(tcp.Result{}) })
	})
}
