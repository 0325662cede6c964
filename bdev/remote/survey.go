package remote

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"
)

const (
	// parallelSubsystems is how many subsystems a survey asks at a time.
	parallelSubsystems = 16
	// exampleCount is how many namespaces the error about a missing one names.
	exampleCount = 3
)

// Subsystem is what a survey found of one subsystem.
type Subsystem struct {
	NQN        string
	Paths      []Endpoint
	Namespaces []Surveyed
	Err        error // why no path listed its namespaces
}

// Surveyed is a namespace that a survey found.
type Surveyed struct {
	Identity
	Err error // why it cannot be attached
}

// Find looks for a volume as Attach does, and opens nothing.
func (f *Fabric) Find(ctx context.Context, spec Spec) error {
	s, err := f.startSearch(&spec)
	if err != nil {
		return err
	}
	defer s.finish()
	_, err = s.run(ctx)
	return err
}

// Survey lists the subsystems that spec leads to, with their namespaces. The spec's ID may be any.
func (f *Fabric) Survey(ctx context.Context, spec Spec) ([]Subsystem, error) {
	spec.ID = uuid.Max
	s, err := f.startSearch(&spec)
	if err != nil {
		return nil, err
	}
	defer s.finish()
	subsystems, err := s.listSubsystems(ctx)
	var group errgroup.Group
	group.SetLimit(parallelSubsystems)
	for i := range subsystems {
		group.Go(func() error {
			subsystems[i].Namespaces, subsystems[i].Err = f.askAnyPath(ctx, &spec, subsystems[i])
			return nil
		})
	}
	return subsystems, cmp.Or(err, group.Wait())
}

func (f *Fabric) startSearch(spec *Spec) (*search, error) {
	if err := spec.Validate(); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ctx.Err() != nil {
		return nil, errClosed
	}
	f.complete(spec)
	return f.newSearch(spec), nil
}

func (s *search) finish() {
	s.fabric.mu.Lock()
	defer s.fabric.mu.Unlock()
	s.release()
}

// listSubsystems reads the discovery logs afresh.
func (s *search) listSubsystems(ctx context.Context) (all []Subsystem, err error) {
	f := s.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	for !s.logsAreFresh() {
		if err := f.await(ctx, &f.discovered); err != nil {
			return nil, fmt.Errorf("%w: no answer from discovery: %w", ErrUnreachable, err)
		}
	}
	paths := map[string][]Endpoint{}
	if len(s.spec.Paths) > 0 {
		paths[s.spec.SubNQN] = s.spec.Paths
	}
	for _, d := range s.discoveryClients {
		for listed := range d.listings {
			if cmp.Or(s.spec.SubNQN, listed) == listed {
				paths[listed] = canonicalSet(slices.Concat(paths[listed], d.endpointsOf(listed, s.spec.Settings)))
			}
		}
	}
	if len(paths) == 0 {
		return nil, s.bestError(s.spec.SubNQN)
	}
	for _, nqn := range slices.Sorted(maps.Keys(paths)) {
		all = append(all, Subsystem{NQN: nqn, Paths: paths[nqn]})
	}
	return all, nil
}

// askAnyPath asks all paths at once, so that one which is silent holds nothing up, and takes the first answer.
func (f *Fabric) askAnyPath(ctx context.Context, spec *Spec, subsystem Subsystem) ([]Surveyed, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan Subsystem, len(subsystem.Paths))
	for _, endpoint := range subsystem.Paths {
		go func() {
			found, err := f.askPath(ctx, connKey{spec.HostNQN, subsystem.NQN, endpoint}, spec.Settings)
			answers <- Subsystem{Namespaces: found, Err: err}
		}()
	}
	var failures []error
	for range subsystem.Paths {
		answer := <-answers
		if answer.Err == nil {
			return answer.Namespaces, nil
		}
		failures = append(failures, answer.Err)
	}
	return nil, cmp.Or(mostRelevant(failures), errNoPath)
}

func (f *Fabric) askPath(ctx context.Context, key connKey, settings func(Target) Settings) ([]Surveyed, error) {
	f.mu.Lock()
	if f.ctx.Err() != nil {
		f.mu.Unlock()
		return nil, errClosed
	}
	p := f.acquirePath(key, settings)
	f.mu.Unlock()
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		p.release()
	}()
	s, err := p.nextSession(ctx, nil)
	if err != nil {
		return nil, err
	}
	active, err := s.controller.ActiveNamespaces(ctx)
	found := make([]*namespace, len(active))
	if err == nil {
		err = inParallel(len(active), func(i int) (err error) {
			found[i], err = identifyNamespace(ctx, s.controller, active[i])
			return err
		})
	}
	if err != nil {
		return nil, p.explain(err)
	}
	var all []Surveyed
	for _, ns := range found {
		if ns == nil {
			continue
		}
		one := Surveyed{lookupResult{path: p, session: s, namespace: ns}.identity(), ns.checkAttach()}
		if len(ns.ids()) == 0 {
			one.Err = fmt.Errorf("%w: namespace %d has neither an NGUID nor a UUID", ErrUnsupported, ns.nsid)
		}
		all = append(all, one)
	}
	return all, nil
}

// examples ends the error about a missing namespace with some that are there.
func (c *namespaceCache) examples() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var names []string
	for _, nsid := range slices.Sorted(maps.Keys(c.byNSID)) {
		ns := c.byNSID[nsid]
		if id := cmp.Or(ns.uuid, ns.nguid); id != uuid.Nil && len(names) < exampleCount {
			names = append(names, fmt.Sprintf("%s (NSID %d)", uuid.UUID(id), nsid))
		}
	}
	if len(names) == 0 {
		return ""
	}
	if more := len(c.byNSID) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("and %d more", more))
	}
	return "; the subsystem has " + strings.Join(names, ", ")
}
