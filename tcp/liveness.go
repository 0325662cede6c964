package tcp

import (
	"context"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

// A slow command never ends a connection. The target would go on with it, and a write could land on newer data.
// So liveness is judged apart from commands: the controller's by Keep Alive, and each connection's by TCP.

const (
	// keepAlivesPerTimeout lets a target take three quarters of its timeout to get to a Keep Alive.
	keepAlivesPerTimeout = 4
	// tcpProbes is how many TCP keep-alive probes, or checks of TCP's state, fit in half a timeout.
	tcpProbes = 4
)

// keepAlive sends Keep Alive, and waits for each answer for the timeout in force (NVMe 2.1, 3.9.3).
func (c *Controller) keepAlive(last time.Time) {
	ping := request{name: "keep-alive", command: nvme.Command{Opcode: nvme.AdminKeepAlive}}
	for {
		select {
		case <-time.After(c.options.KeepAlive/keepAlivesPerTimeout - time.Since(last)):
		case <-c.Done():
			return
		}
		if c.shuttingDown.Load() {
			return
		}
		last, ping.timeout = time.Now(), c.keepAliveInForce()
		if _, err := c.admin.execute(context.Background(), ping); err != nil && !c.lacksKeepAlive(err) {
			if !c.shuttingDown.Load() {
				c.Fail(explainDemand(err))
			}
			return
		}
	}
}

// lacksKeepAlive reports whether err is from a discovery controller that does not have the command, which is
// optional there. Its refusal shows just as well that it is alive.
func (c *Controller) lacksKeepAlive(err error) bool {
	return c.options.SubNQN == nvme.DiscoveryNQN && (hasStatus(err, nvme.InvalidOpcode) || hasStatus(err, nvme.InvalidField))
}

func (c *Controller) keepAliveInForce() time.Duration {
	return max(c.options.KeepAlive, time.Duration(c.targetKeepAlive.Load()))
}

// adminTimeout limits an admin command. Zero means that it may take as long as keep-alives are answered.
func (c *Controller) adminTimeout() time.Duration {
	switch {
	case !c.connected.Load():
		return c.options.AdminTimeout
	case c.isDiscovery(): // It has no I/O that a reconnect could harm.
		return max(c.options.AdminTimeout, c.keepAliveInForce())
	default:
		return 0
	}
}

// limitUnacknowledged has the kernel end an admin connection whose bytes go unacknowledged for timeout. That finds
// a dead network sooner than a target's longer keep-alive timeout would.
func limitUnacknowledged(conn net.Conn, timeout time.Duration) {
	setTCPOption(conn, unix.TCP_USER_TIMEOUT, int(min(timeout.Milliseconds(), 1<<31-1)))
}

// probeWhenSilent has the kernel end an I/O connection that has nothing to send, once the target's TCP has answered
// no probe for timeout.
func probeWhenSilent(conn net.Conn, timeout time.Duration) {
	if c, ok := conn.(*net.TCPConn); ok {
		half := min(timeout/2, time.Hour)
		// It fails only on a dead connection, which the next step finds.
		_ = c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: half, Interval: half / tcpProbes, Count: tcpProbes})
	}
}

// silenceReporter is a Socket that knows whether its peer's TCP still answers.
type silenceReporter interface {
	// silence is how long the peer has acknowledged nothing, or zero unless TCP has been asking in vain.
	silence() time.Duration
}

// TCP_USER_TIMEOUT will not do for an I/O connection: it also ends one whose target is alive but has stopped
// reading, as a target does when its back end is busy. Such a target still answers each window probe.
func (s *kernelSocket) silence() time.Duration {
	info, err := unix.GetsockoptTCPInfo(s.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0
	}
	// Into a window that has shrunk to zero, TCP resends data and counts neither retransmissions nor probes.
	const answerMilliseconds = 1000
	unanswered := info.Unacked > 0 && info.Last_data_sent >= answerMilliseconds && info.Last_data_sent < info.Last_ack_recv
	if !unanswered && info.Retransmits < 2 && info.Probes < 2 {
		return 0
	}
	return time.Duration(info.Last_ack_recv) * time.Millisecond
}

func (s *tlsSocket) silence() time.Duration { return silenceOf(s.below) }

func silenceOf(socket Socket) time.Duration {
	if reporter, ok := socket.(silenceReporter); ok {
		return reporter.silence()
	}
	return 0
}

func (q *Queue) watchLiveness() {
	if !q.timer.IsSet() {
		q.timer.Reset(q.timeout / (2 * tcpProbes))
	}
}

// checkLiveness runs now and then while commands are in flight.
func (q *Queue) checkLiveness() {
	switch {
	case q.inUse.Len() == 0:
	case silenceOf(q.socket) < q.timeout:
		q.watchLiveness()
	default:
		q.fail(fmt.Errorf("%w: nothing on an I/O connection was acknowledged for %v", ErrTimeout, q.timeout))
	}
}
