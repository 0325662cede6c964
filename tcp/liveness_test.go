package tcp

import (
	"errors"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

func TestSlowCommandKeepsTheConnection(t *testing.T) {
	r := newRig(t, shape{})
	slow, cid := r.start(nvme.OpFlush, nil)
	for range 100 {
		r.now += testTimeout
		r.wantPending(slow)
	}
	r.respond(cid, nvme.Success)
	r.wantResult(slow, Answered, nvme.Success)
}

func TestUnacknowledgedConnectionEnds(t *testing.T) {
	r := newRig(t, shape{})
	x, _ := r.start(nvme.OpFlush, nil)
	r.now, r.socket.silent = testTimeout, testTimeout-1
	r.wantPending(x)
	r.now, r.socket.silent = r.now+testTimeout/8, testTimeout
	r.wantResult(x, Unknown, nvme.HostPathError)
	if !errors.Is(r.failure, ErrTimeout) || !r.socket.closed {
		t.Errorf("failure %v, closed %v", r.failure, r.socket.closed)
	}
}

// The second target rounds the timeout up to 10 s, as SPDK does.
var timeoutsInForce = map[uint16]time.Duration{0: defaultKeepAlive, 100: 10 * time.Second}

func TestSilentTargetIsLeftAfterTheTimeoutInForce(t *testing.T) {
	for kas, inForce := range timeoutsInForce {
		scripted(t, func(t *testing.T, target *scriptedTarget) {
			target.script, target.identity.KAS = ignore(nvme.AdminKeepAlive), kas
			c := target.connect(t, target.options())
			if took := timed(func() { <-c.Done() }); took != defaultKeepAlive/4+inForce {
				t.Errorf("with %v in force, left after %v", inForce, took)
			}
			wantError(t, c.Err(), ErrTimeout)
		})
	}
}

func TestLateKeepAliveDoesNothing(t *testing.T) {
	for kas, inForce := range timeoutsInForce {
		scripted(t, func(t *testing.T, target *scriptedTarget) {
			target.identity.KAS = kas
			target.script = func(_ *session, command nvme.Command) bool {
				if command.Opcode == nvme.AdminKeepAlive && len(target.seen(nvme.AdminKeepAlive)) == 2 {
					time.Sleep(inForce - time.Millisecond)
				}
				return false
			}
			c := target.connect(t, target.options())
			time.Sleep(time.Minute)
			must(t, c.Err())
		})
	}
}

func TestSlowAdminCommandKeepsTheConnection(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		target.script = func(s *session, command nvme.Command) bool {
			if command.Opcode == vendorOpcode {
				time.AfterFunc(time.Minute+time.Millisecond, func() { s.respond(command, nvme.Success, 0) })
			}
			return command.Opcode == vendorOpcode
		}
		_, err := target.connect(t, target.options()).execute(t.Context(), "test", nvme.Command{Opcode: vendorOpcode}, nil)
		must(t, err)
	})
}

func TestDemandForAuthenticationEndsTheAssociation(t *testing.T) {
	for _, opcode := range []uint8{nvme.AdminKeepAlive, vendorOpcode} {
		scripted(t, func(t *testing.T, target *scriptedTarget) {
			target.script = func(s *session, command nvme.Command) bool {
				return command.Opcode == opcode && s.respond(command, nvme.AuthenticationRequired|nvme.DoNotRetry, 0)
			}
			c := target.connect(t, target.options())
			_, _ = c.execute(t.Context(), "test", nvme.Command{Opcode: vendorOpcode}, nil)
			<-c.Done()
			wantError(t, c.Err(), ErrAuthentication)
		})
	}
}
