//go:build invariants

package bdev

import (
	"fmt"
	"strings"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

func expectPanic(t *testing.T, want string, misuse func()) {
	t.Helper()
	defer func() {
		if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
			t.Errorf("the panic is %s, want %q", got, want)
		}
	}()
	misuse()
}

func TestMisuseOfAnIOIsCaught(t *testing.T) {
	g := newDiskRig(t, DiskOptions{})
	g.device.stalled = true
	x := g.submit(0, OperationRead, 0, filled(0, 1))
	expectPanic(t, "submitted twice", func() { g.disk.Channel(g.pollers[0]).Submit(&x.IO) })
	g.complete(x)
	expectPanic(t, "completed twice", func() { x.request.Done(nvme.Success) })
	expectPanic(t, "another poller", func() { g.disk.Channel(g.pollers[1]).Submit(&x.IO) })
	x.finish(nvme.InternalError)
}

func TestClosingAChannelWithRequestsIsCaught(t *testing.T) {
	limiter := NewLimiter()
	limiter.Set(Limits{TotalOps: 1})
	for _, device := range []Device{NewLimited(newTestMemory(t), limiter), newTestFile(t)} {
		u := newUser(t, device, poller.Config{PoolBytes: accel.MaxBufferBytes})
		u.poller.Accel().Pool().Get(accel.MaxBufferBytes)
		first, second := u.submit(newCall(OpRead, 0, filled(0, 1))), u.submit(newCall(OpRead, 0, filled(0, 1)))
		expectPanic(t, "closed with requests", u.channel.Close)
		u.channel.Cancel(&first.Request)
		u.channel.Cancel(&second.Request)
	}
}
