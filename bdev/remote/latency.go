package remote

import "time"

const (
	// assumedLatency stands in until a path has answered. It is below that of a slow path, and above that of a good one.
	assumedLatency = 10 * time.Millisecond
	// Paths within alikeFactor of each other share the load by queue depth.
	alikeFactor = 2
	// A path that is passed over gets one read, to be measured again, after both probeTime and probeCommands.
	probeTime     = 5 * time.Second
	probeCommands = 100
)

// fastest is choose for LeastLatency. Only a read may probe: a write that hangs would need a write fence.
func (c *channel) fastest(routes []*route, mayProbe bool) (best *route) {
	for _, r := range routes {
		if r.takesIO() && (best == nil || r.state() < best.state() || r.state() == best.state() && c.meterOf(r).beats(c.meterOf(best))) {
			best = r
		}
	}
	for _, r := range routes {
		if best == nil || r == best || r.state() != best.state() || !r.takesIO() {
			continue
		}
		m := c.meterOf(r)
		if m.passedOver++; mayProbe && m.needsProbe() {
			return r
		}
	}
	return best
}

// expected grows while a path hangs, although no command completes there to raise its mean.
func (m *meter) expected() time.Duration {
	if m.commands == 0 {
		return max(assumedLatency, m.silence())
	}
	return max(m.mean, m.silence())
}

func (m *meter) beats(other *meter) bool {
	own, others := m.expected(), other.expected()
	if own*alikeFactor < others || others*alikeFactor < own || m.inFlight == other.inFlight {
		return own < others
	}
	return m.inFlight < other.inFlight
}

func (m *meter) needsProbe() bool {
	return m.passedOver > probeCommands && m.inFlight == 0 && (m.commands == 0 || m.poller.Now()-m.owedSince >= probeTime)
}
