package tcp

// KeepSpareID has the group leave one command id of each queue to pinned commands. They cannot go elsewhere, and
// would otherwise wait for as long as a hung volume fills their queue. Call it before NewShare.
func (g *Group) KeepSpareID() {
	const leastDepth = 4 // whose half still takes a fused pair
	if g.depth > leastDepth {
		g.depth--
	}
}

// placePinned returns a queue of c's controller that may take it now, or nil.
func (s *Share) placePinned(c *Command) *Queue {
	g := s.group
	for _, q := range g.queues {
		room := q.depth
		switch {
		case !s.slow || s.inFlight.Len() == 0: // One late answer makes a share slow, and all its commands wait behind c.
		case q == g.home:
			room = (g.depth + 1) / 2
		default:
			room = g.depth
		}
		if q.controllerID == c.ControllerID && q.outstanding < room {
			return q
		}
	}
	return nil
}
