package remote

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"

	"github.com/npid-project/npid/tcp"
)

// parallelCommands is how many admin commands a scan or a check keeps in flight.
const parallelCommands = 8

// namespaceCache finds namespaces on one controller by NGUID or UUID. With it, finding n namespaces takes O(n)
// commands in all. It only says which NSID to try: every result comes from a fresh Identify.
type namespaceCache struct {
	controller *tcp.Controller
	seen       func(id [16]byte)
	scanning   chan struct{} // a lock that a scan takes

	mu     sync.Mutex
	byNSID map[uint32]*namespace
	byID   map[[16]byte][]uint32
}

func newNamespaceCache(controller *tcp.Controller, seen func(id [16]byte)) *namespaceCache {
	return &namespaceCache{
		controller: controller, seen: seen, scanning: make(chan struct{}, 1),
		byNSID: map[uint32]*namespace{}, byID: map[[16]byte][]uint32{},
	}
}

// find returns the namespace that has id. It tries the NSID hint first, unless that is zero. If thorough, it
// identifies cached namespaces again before it gives up, in case an event was missed.
func (c *namespaceCache) find(ctx context.Context, id [16]byte, hint uint32, thorough bool) (*namespace, error) {
	if hint != 0 {
		if ns, err := c.identify(ctx, hint); err != nil || ns.hasID(id) {
			return ns, err
		}
	}
	if ns, err := c.findCached(ctx, id); ns != nil || err != nil {
		return ns, err
	}
	select {
	case c.scanning <- struct{}{}:
		defer func() { <-c.scanning }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	// The scan that we waited for may have seen it.
	ns, err := c.findCached(ctx, id)
	if ns == nil && err == nil {
		ns, err = c.scan(ctx, id, thorough)
	}
	if ns == nil && err == nil {
		err = fmt.Errorf("%w: no namespace has the NGUID or UUID %s%s", ErrNotFound, uuid.UUID(id), c.examples())
	}
	return ns, err
}

func (c *namespaceCache) scan(ctx context.Context, id [16]byte, thorough bool) (*namespace, error) {
	active, err := c.controller.ActiveNamespaces(ctx)
	if err != nil {
		return nil, err
	}
	var unseen, seen []uint32
	c.mu.Lock()
	for _, nsid := range active {
		if c.byNSID[nsid] == nil {
			unseen = append(unseen, nsid)
		} else {
			seen = append(seen, nsid)
		}
	}
	c.mu.Unlock()
	if ns, err := c.search(ctx, id, unseen); ns != nil || err != nil || !thorough {
		return ns, err
	}
	return c.search(ctx, id, seen)
}

func (c *namespaceCache) search(ctx context.Context, id [16]byte, nsids []uint32) (*namespace, error) {
	err := inParallel(len(nsids), func(i int) error {
		_, err := c.identify(ctx, nsids[i])
		return err
	})
	if err != nil {
		return nil, err
	}
	return c.findCached(ctx, id)
}

// findCached identifies the NSIDs at which id was last seen. It returns nil if none has it now.
func (c *namespaceCache) findCached(ctx context.Context, id [16]byte) (found *namespace, err error) {
	c.mu.Lock()
	places := slices.Sorted(slices.Values(c.byID[id]))
	c.mu.Unlock()
	for _, nsid := range places {
		switch ns, err := c.identify(ctx, nsid); {
		case err != nil:
			return nil, err
		case !ns.hasID(id):
		case found != nil:
			return nil, fmt.Errorf("%w: namespaces %d and %d both have the id %s", ErrUnsupported, found.nsid, nsid, uuid.UUID(id))
		default:
			found = ns
		}
	}
	return found, nil
}

func (c *namespaceCache) identify(ctx context.Context, nsid uint32) (*namespace, error) {
	ns, err := identifyNamespace(ctx, c.controller, nsid)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.drop(nsid)
	if ns != nil {
		c.byNSID[nsid] = ns
		for _, id := range ns.ids() {
			c.byID[id] = append(c.byID[id], nsid)
			c.seen(id)
		}
	}
	return ns, nil
}

// has reports whether id was on this controller when it was last looked at.
func (c *namespaceCache) has(id [16]byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.byID[id]) > 0
}

// ids returns the distinct identifiers that a volume can be named by.
func (ns *namespace) ids() [][16]byte {
	ids := slices.Compact([][16]byte{ns.nguid, ns.uuid})
	return slices.DeleteFunc(ids, func(id [16]byte) bool { return id == [16]byte{} })
}

// invalidate makes the next scan identify the changed namespaces, or all, again.
func (c *namespaceCache) invalidate(changed []uint32, all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if all {
		clear(c.byNSID)
		clear(c.byID)
	}
	for _, nsid := range changed {
		c.drop(nsid)
	}
}

func (c *namespaceCache) drop(nsid uint32) {
	ns := c.byNSID[nsid]
	if ns == nil {
		return
	}
	delete(c.byNSID, nsid)
	for _, id := range ns.ids() {
		c.byID[id] = slices.DeleteFunc(c.byID[id], func(other uint32) bool { return other == nsid })
		if len(c.byID[id]) == 0 {
			delete(c.byID, id)
		}
	}
}

// inParallel calls do for each index below count, and returns the first error.
func inParallel(count int, do func(i int) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(parallelCommands)
	for i := 0; i < count && failed.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}
