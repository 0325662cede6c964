package remote

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp"
)

const (
	// shareDelay is how far PathTraffic may lag. In return, a command writes nothing that another thread reads.
	shareDelay = 250 * time.Millisecond
	// inUseTime is how long a path counts as in use after its last command.
	inUseTime = 2 * time.Second
	// latencyLifetime is how long the latency of an idle path is reported.
	latencyLifetime = time.Minute
	// smoothing is the share of a new answer in the mean, as a divisor. An answer after a pause of restartTime is
	// the whole mean.
	smoothing   = 8
	restartTime = time.Second

	// A path is slow if slowAnswers in a row each took slowLatency, or if it has owed an answer for slowSilence,
	// unless no other path can be slowFactor times as fast.
	slowLatency = 100 * time.Millisecond
	slowAnswers = 3
	slowSilence = time.Second
	slowFactor  = 4
)

// PathTraffic counts one volume's reads and writes on a path, since the path last became live.
type PathTraffic struct {
	Commands, Bytes uint64        // of those that succeeded
	Time            time.Duration // the sum of their latencies
	InFlight        int
	// Latency is the recent mean, or for how long the path has owed an answer if that is longer. It is zero if unknown.
	Latency time.Duration
	InUse   bool
	Slow    bool // beside the volume's other paths
}

// Negotiated is what a path's target agreed to, which may be less than was offered.
type Negotiated struct {
	Authenticated, TLS, HeaderDigest, DataDigest bool
}

func (s *session) negotiated() Negotiated {
	info := s.controller.Info()
	return Negotiated{info.Authenticated, info.TLS, info.HeaderDigest, info.DataDigest}
}

// meter measures a route's reads and writes on one poller, which owns all of it but shared.
type meter struct {
	poller *poller.Poller
	timer  *poller.Timer

	commands, bytes uint64
	time            time.Duration
	inFlight        int
	mean            time.Duration
	answeredAt      time.Duration
	owedSince       time.Duration // the last answer, or the send that ended an idle time
	slowInARow      int
	passedOver      int // by LeastLatency, since its last command

	shared struct {
		commands, bytes             atomic.Uint64
		time, inFlight, latency, at atomic.Int64
		slow                        atomic.Bool
	}
}

func newMeters(groups []*pollGroup) (meters []*meter) {
	for _, g := range groups {
		m := &meter{poller: g.poller}
		m.timer = g.poller.NewTimer(m.share)
		meters = append(meters, m)
	}
	return meters
}

func (c *channel) meterOf(r *route) *meter { return r.meters[c.pollGroup.index] }

// isMetered leaves out flushes and deallocations, whose time says little about a path.
func isMetered(command *tcp.Command) bool {
	return command.NVMe.Opcode == nvme.OpRead || command.NVMe.Opcode == nvme.OpWrite
}

func (m *meter) sent(command *tcp.Command) {
	if !isMetered(command) {
		return
	}
	if m.inFlight++; m.inFlight == 1 {
		m.owedSince = m.poller.Now()
		if !m.timer.IsSet() {
			m.timer.Reset(shareDelay)
		}
	}
	m.passedOver = 0
}

// ended takes no latency from a command that failed, since a path that fails quickly is not fast.
func (m *meter) ended(command *tcp.Command, succeeded bool) {
	if !isMetered(command) {
		return
	}
	if m.inFlight--; !succeeded {
		return
	}
	now := m.poller.Now()
	took := now - command.Sent
	if m.commands == 0 || command.Sent-m.answeredAt >= restartTime {
		m.mean = took
	}
	m.mean += (took - m.mean) / smoothing
	m.commands, m.bytes, m.time = m.commands+1, m.bytes+uint64(command.Size), m.time+took
	m.answeredAt, m.owedSince = now, now
	if m.slowInARow++; took < slowLatency {
		m.slowInARow = 0
	}
}

// silence is how long the path has owed an answer. Keep-alives do not end it.
func (m *meter) silence() time.Duration {
	if m.inFlight == 0 {
		return 0
	}
	return m.poller.Now() - m.owedSince
}

func (m *meter) share() {
	s := &m.shared
	s.commands.Store(m.commands)
	s.bytes.Store(m.bytes)
	s.time.Store(int64(m.time))
	s.inFlight.Store(int64(m.inFlight))
	s.latency.Store(int64(max(m.mean, m.silence())))
	s.slow.Store(m.slowInARow >= slowAnswers || m.silence() >= slowSilence)
	s.at.Store(int64(m.poller.Now()))
	if m.inFlight > 0 {
		m.timer.Reset(shareDelay)
	}
}

// ownTraffic judges Slow without regard to other routes.
func (r *route) ownTraffic() (sum PathTraffic) {
	for _, m := range r.meters {
		s := &m.shared
		at := time.Duration(s.at.Load())
		if at == 0 {
			continue
		}
		sum.Commands += s.commands.Load()
		sum.Bytes += s.bytes.Load()
		sum.Time += time.Duration(s.time.Load())
		sum.InFlight += int(s.inFlight.Load())
		if age := m.poller.Clock() - at; age < latencyLifetime {
			sum.Latency = max(sum.Latency, time.Duration(s.latency.Load()))
			sum.InUse = sum.InUse || age < inUseTime
			sum.Slow = sum.Slow || s.slow.Load()
		}
	}
	return sum
}

// traffic takes another route of unknown latency to be faster, because failover never tries it.
func (v *Volume) traffic(r *route) PathTraffic {
	t := r.ownTraffic()
	t.Slow = t.Slow && slices.ContainsFunc(*v.routes.Load(), func(other *route) bool {
		return other != r && other.takesIO() && other.ownTraffic().Latency*slowFactor <= t.Latency
	})
	return t
}

// SlowPaths gives the latency of each slow path, by its name. Unlike Status, it takes no lock.
func (v *Volume) SlowPaths() (slow map[string]time.Duration) {
	routes := *v.routes.Load()
	if len(routes) < 2 { // A path is slow only beside another.
		return nil
	}
	for _, r := range routes {
		if t := v.traffic(r); t.Slow {
			if slow == nil {
				slow = map[string]time.Duration{}
			}
			slow[r.session.path.key.endpoint.Name()] = t.Latency
		}
	}
	return slow
}
