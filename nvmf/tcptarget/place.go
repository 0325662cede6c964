package tcptarget

import (
	"net"

	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// place chooses a new connection's poller. Until it sends Connect, only its address tells its host. It needs Server.mu.
func (s *Server) place(peer string) *balance.Placement {
	var siblings []*poller.Poller
	if s.config.Balancer != nil {
		for c := range s.connections {
			if hostOf(c.peer) == hostOf(peer) {
				siblings = append(siblings, c.poller)
			}
		}
	}
	return s.config.Balancer.Place(s.config.Pollers, s.accepted, siblings, nil)
}

func hostOf(peer string) string {
	host, _, _ := net.SplitHostPort(peer) // A socket's address always has both.
	return host
}
