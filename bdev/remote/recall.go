package remote

// recallCommands has every poller take back the commands that still wait for a route which takes no more I/O. They
// may wait there for long, and by then the route's NSID may belong to another namespace. Any goroutine may call it.
func (f *Fabric) recallCommands() {
	for _, g := range f.pollGroups {
		if !g.recalling.Swap(true) {
			g.poller.Post(g.recall)
		}
	}
}

func (g *pollGroup) recall() {
	g.recalling.Store(false)
	for c := g.channels.Front(); c != nil; c = c.node.Next() {
		for t := c.tasks.Front(); t != nil; t = t.node.Next() {
			if r := t.route; r != nil && !r.takesIO() && t.command.Sent == notSent && c.queueOf(r).Abandon(&t.command) {
				t.withdrawn()
				c.park(t.request)
			}
		}
	}
	g.resume()
}
