package linkwatch

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Watcher follows the kernel's links, addresses and routes. It is safe for
// concurrent use, and costs nothing while they do not change. A nil Watcher
// watches nothing.
type Watcher struct {
	socket  *nl.NetlinkSocket
	changed chan struct{} // holds at most one wake-up, so a burst costs one pass
	closed  chan struct{}
	once    sync.Once
	running sync.WaitGroup

	mu      sync.Mutex
	watches map[*watch]struct{}
}

type route struct {
	from Binding
	to   netip.Addr
}

type watch struct {
	route
	notify func(error)
	down   bool // owned by the goroutine in report
}

// New starts watching the network namespace of the process.
func New() (*Watcher, error) {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return nil, fmt.Errorf("watch links over netlink: %w", err)
	}
	w := &Watcher{
		socket:  socket,
		changed: make(chan struct{}, 1),
		closed:  make(chan struct{}),
		watches: map[*watch]struct{}{},
	}
	w.running.Go(w.listen)
	w.running.Go(w.report)
	return w, nil
}

// Watch calls notify with the reason when target becomes unreachable from the
// binding, also if it already is, and with nil when it is reachable again.
//
// Calls come from one goroutine and must not block. One that is under way may
// finish after stop returns.
func (w *Watcher) Watch(from Binding, target netip.Addr, notify func(error)) (stop func()) {
	if w == nil {
		return func() {}
	}
	added := &watch{route: route{from, target}, notify: notify}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watches[added] = struct{}{}
	w.wake()
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.watches, added)
	}
}

// Close ends all watches and waits for calls under way.
func (w *Watcher) Close() {
	if w == nil {
		return
	}
	w.once.Do(func() {
		close(w.closed)
		w.socket.Close()
	})
	w.running.Wait()
}

func (w *Watcher) wake() {
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

// listen has every watch checked again after each netlink message, and after lost messages. It keeps no copy of
// the kernel's tables, which could go stale.
func (w *Watcher) listen() {
	for {
		_, _, err := w.socket.Receive()
		w.wake()
		var pause time.Duration
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			pause = time.Second
		}
		select {
		case <-w.closed:
			return
		case <-time.After(pause):
		}
	}
}

func (w *Watcher) report() {
	for {
		select {
		case <-w.closed:
			return
		case <-w.changed:
			w.checkAll()
		}
	}
}

func (w *Watcher) checkAll() {
	w.mu.Lock()
	watches := slices.Collect(maps.Keys(w.watches))
	w.mu.Unlock()

	results := map[route]error{}
	for _, each := range watches {
		err, known := results[each.route]
		if !known {
			err = each.from.Reach(each.to)
			results[each.route] = err
		}
		if isDown := err != nil; isDown != each.down && w.watching(each) {
			each.down = isDown
			each.notify(err)
		}
	}
}

func (w *Watcher) watching(each *watch) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	_, ok := w.watches[each]
	return ok
}
