package opi

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/store"
)

const settleRetry = 5 * time.Second

// edit says in next what a call makes of the objects. It runs under mu, and again if the change had to wait.
type edit func(p *plan, next objects) error

// change is one call's edit, while the model is brought into line with it.
type change struct {
	*Service
	name          string // of the call's object
	settling      bool   // it ends an earlier change, and so may make nothing
	before, after *plan

	edited []string // the objects that differ
	owners []string // those whose device or volume may
	roots  []string // what it has locked
}

// apply makes a change, or leaves the objects as they were. Only a drive whose removal has begun stays marked for it.
func (s *Service) apply(ctx context.Context, name string, e edit) error {
	defer s.settleLater(name)
	c := &change{Service: s, name: name}
	err := c.run(ctx, e)
	if err != nil && c.roots != nil && !c.removesDrive() {
		_ = s.settle(ctx, name) // It is tried again later.
	}
	return err
}

func (c *change) removesDrive() bool {
	return c.after.all[c.name] == nil && (ownsDevice(c.name) || ownsVolume(c.name))
}

func (c *change) run(ctx context.Context, e edit) error {
	if err := c.begin(ctx, e); err != nil {
		return err
	}
	fallback := maps.Clone(c.before.all) // what is stored
	defer func() { c.end(fallback) }()
	if err := c.checkCiphers(ctx); err != nil {
		return err
	}
	result := c.result()
	if marked := c.mark(); len(result) > 0 && marked != nil {
		if err := c.model.CommitObjects(store.PutObject(marked.encode())); err != nil {
			return err
		}
		fallback[c.name] = marked
	}
	if err := c.converge(ctx); err != nil {
		return err
	}
	if len(result) > 0 {
		if err := c.model.CommitObjects(result...); err != nil {
			return err
		}
	}
	fallback = nil
	return nil
}

// begin waits until no other change uses the same objects, and publishes the new plan.
func (c *change) begin(ctx context.Context, e edit) error {
	for {
		unlocked, err := c.tryBegin(e)
		if unlocked == nil {
			return err
		}
		select {
		case <-unlocked:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *change) tryBegin(e edit) (waitFor <-chan struct{}, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.locked[rootOf(c.name)] {
		return c.unlocked, nil
	}
	c.before = c.plan.Load()
	next := maps.Clone(c.before.all)
	if err := e(c.before, next); err != nil {
		return nil, err
	}
	c.after = newPlan(next)
	roots := c.survey()
	if slices.ContainsFunc(roots, func(root string) bool { return c.locked[root] }) {
		return c.unlocked, nil
	}
	for _, name := range c.after.live.names() {
		if fault := c.after.faults[name]; fault != nil && c.before.faults[name] == nil && !c.settling {
			return nil, fault
		}
	}
	for _, root := range roots {
		c.locked[root] = true
	}
	c.roots = roots
	c.publish()
	return nil, nil
}

// publish shows a creation at once and a deletion only at its end, so a cipher guards its volume throughout both.
func (c *change) publish() {
	if c.after.all[c.name] != nil {
		c.plan.Store(c.after)
	} else if marked := c.mark(); marked != nil && marked.Deleting {
		all := maps.Clone(c.before.all)
		all[c.name] = marked
		c.plan.Store(newPlan(all))
	}
}

// survey finds what the edit touches, and returns the names to lock.
func (c *change) survey() (roots []string) {
	edited := map[string]bool{c.name: true}
	for name, o := range c.after.all {
		if o != c.before.all[name] {
			edited[name] = true
		}
	}
	c.edited, c.owners = slices.Collect(maps.Keys(edited)), nil
	if old := c.before.all[c.name]; old != nil {
		c.owners = slices.Clone(old.Unsettled)
	}
	for _, p := range []*plan{c.before, c.after} {
		for name := range p.live {
			if (ownsDevice(name) || ownsVolume(name)) && slices.ContainsFunc(p.uses(name), func(used string) bool { return edited[used] }) {
				c.owners = append(c.owners, name)
			}
		}
	}
	c.owners = slices.Compact(slices.Sorted(slices.Values(c.owners)))
	for _, name := range slices.Concat(c.edited, c.owners) {
		for _, used := range slices.Concat(c.before.uses(name), c.after.uses(name)) {
			roots = append(roots, rootOf(used))
		}
	}
	return roots
}

// end publishes the edited objects as they are in fallback, or with none as the change made them, and unlocks.
func (c *change) end(fallback objects) {
	c.mu.Lock()
	defer c.mu.Unlock()
	outcome, all := c.after.all, maps.Clone(c.plan.Load().all)
	if fallback != nil {
		outcome = fallback
	}
	for _, name := range c.edited {
		if all[name] = outcome[name]; all[name] == nil {
			delete(all, name)
		}
	}
	c.plan.Store(newPlan(all))
	for _, root := range c.roots {
		delete(c.locked, root)
	}
	close(c.unlocked)
	c.unlocked = make(chan struct{})
}

// result is what to store at the end. It is empty for a call that repeats an earlier one.
func (c *change) result() (changes []store.Change) {
	for _, name := range c.edited {
		switch old, next := c.before.all[name], c.after.all[name]; {
		case old == next:
		case next == nil:
			changes = append(changes, store.DeleteObject(name))
		case old == nil || !reflect.DeepEqual(old.encode(), next.encode()):
			changes = append(changes, store.PutObject(next.encode()))
		}
	}
	return changes
}

// mark returns what to store before the model is changed, or nil if nothing need be.
func (c *change) mark() *object {
	if len(c.owners) == 0 || c.settling {
		return nil
	}
	var marked object
	if old := c.before.all[c.name]; old != nil {
		marked = *old
		marked.Deleting = old.Deleting || c.removesDrive()
	} else {
		marked = *c.after.all[c.name]
		marked.Deleting = true
	}
	marked.Unsettled = c.owners
	return &marked
}

func (s *Service) isMarked(name string) bool {
	o := s.plan.Load().all[name]
	return o != nil && len(o.Unsettled) > 0
}

// settle ends a change of the named object that was cut short, if there is one.
func (s *Service) settle(ctx context.Context, name string) error {
	if !s.isMarked(name) {
		return nil
	}
	c := &change{Service: s, name: name, settling: true}
	return c.run(ctx, func(_ *plan, next objects) error {
		if o := next[name]; o != nil && o.Deleting {
			delete(next, name)
		} else if o != nil {
			settled := *o
			settled.Unsettled, next[name] = nil, &settled
		}
		return nil
	})
}

// settleLater goes on trying until the object has no mark, or the model closes.
func (s *Service) settleLater(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.isMarked(name) || s.retrying[name] {
		return
	}
	s.retrying[name] = true
	go func() {
		ctx, cancel := s.untilClosing()
		defer cancel()
		for first := true; ; first = false {
			err := s.settle(ctx, name)
			if ctx.Err() != nil || s.stopRetrying(name) {
				return
			}
			if first && err != nil {
				s.log.Warn("an OPI change was cut short, and cannot be settled yet", zap.String("name", name), zap.Error(err))
			}
			select {
			case <-time.After(settleRetry):
			case <-ctx.Done():
			}
		}
	}()
}

// stopRetrying reports whether the object is settled.
func (s *Service) stopRetrying(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isMarked(name) {
		return false
	}
	delete(s.retrying, name)
	return true
}
