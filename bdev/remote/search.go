package remote

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/google/uuid"
)

// search finds the namespace for one Attach.
type search struct {
	fabric           *Fabric
	spec             *Spec
	discoveryClients []*discoveryClient
	refreshed        []func() bool // nil until the discovery logs are asked for again

	paths    map[connKey]*path // those tried so far; kept open until the volume has its own reference
	results  chan lookupResult
	pending  int
	failures []lookupResult
}

// lookupResult is the outcome of looking for the namespace on one path.
type lookupResult struct {
	path      *path
	session   *session
	namespace *namespace
	err       error
}

func (f *Fabric) newSearch(spec *Spec) *search {
	return &search{
		fabric: f, spec: spec, discoveryClients: f.acquireDiscoveryClients(spec),
		paths: map[connKey]*path{}, results: make(chan lookupResult),
	}
}

func (s *search) release() {
	for _, p := range s.paths {
		p.release()
	}
	for _, d := range s.discoveryClients {
		d.release()
	}
}

// run looks where the volume should be, and only then connects to every other subsystem.
func (s *search) run(ctx context.Context) (lookupResult, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	named := s.spec.SubNQN
	if named == "" {
		if likely := s.likelySubsystem(); likely != "" {
			if found, err := s.within(ctx, likely); err == nil {
				return found, nil
			}
		}
		return s.within(ctx, "")
	}
	found, err := s.within(ctx, named)
	if !errors.Is(err, ErrNotFound) {
		return found, err
	}
	if other, missing := s.within(ctx, ""); missing == nil {
		if other.path.key.subNQN == named {
			return other, nil
		}
		return lookupResult{}, fmt.Errorf("%w: %s is in %s, not in %s", ErrWrongSubsystem, uuid.UUID(s.spec.ID), other.path.key.subNQN, named)
	}
	return lookupResult{}, err
}

func (s *search) likelySubsystem() string {
	s.fabric.mu.Lock()
	defer s.fabric.mu.Unlock()
	return s.fabric.subsystemHints[s.spec.ID]
}

// within tries all paths to a subsystem at once, or to any if subNQN is empty, as discovery reveals them.
func (s *search) within(ctx context.Context, subNQN string) (lookupResult, error) {
	for {
		discovered, err := s.advance(ctx, subNQN)
		if err != nil {
			return lookupResult{}, err
		}
		select {
		case result := <-s.results:
			s.pending--
			if result.err == nil {
				return result, nil
			}
			s.failures = append(s.failures, result)
		case <-discovered:
		case <-ctx.Done():
			return lookupResult{}, fmt.Errorf("%w: no answer about volume %s: %w", ErrUnreachable, uuid.UUID(s.spec.ID), ctx.Err())
		}
	}
}

// advance starts a look-up on each new path. It fails if there is nothing left to wait for.
func (s *search) advance(ctx context.Context, subNQN string) (discovered <-chan struct{}, err error) {
	f := s.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ctx.Err() != nil {
		return nil, errClosed
	}
	for _, endpoint := range s.spec.Paths {
		s.try(ctx, s.spec.SubNQN, endpoint)
	}
	for _, d := range s.discoveryClients {
		subsystems := []string{subNQN}
		if subNQN == "" {
			subsystems = slices.Sorted(maps.Keys(d.endpoints))
		}
		for _, listed := range subsystems {
			for _, endpoint := range d.endpoints[listed] {
				s.try(ctx, listed, endpoint)
			}
		}
	}
	if s.pending == 0 && s.logsAreFresh() {
		return nil, s.bestError(subNQN)
	}
	return f.discovered.next(), nil
}

func (s *search) logsAreFresh() bool {
	if s.refreshed == nil {
		for _, d := range s.discoveryClients {
			s.refreshed = append(s.refreshed, d.refresh())
		}
	}
	return !slices.ContainsFunc(s.refreshed, func(done func() bool) bool { return !done() })
}

func (s *search) try(ctx context.Context, subNQN string, endpoint Endpoint) {
	key := connKey{s.spec.HostNQN, subNQN, endpoint}
	if s.paths[key] != nil {
		return
	}
	p := s.fabric.acquirePath(key, s.spec.Settings)
	s.paths[key] = p
	s.pending++
	s.fabric.running.Go(func() {
		result := p.lookUp(ctx, s.spec.ID)
		select {
		case s.results <- result:
		case <-ctx.Done():
		}
	})
}

// bestError picks the most useful failure. If one path says that the volume is not in a subsystem, it does not
// matter that other paths to that subsystem are down.
func (s *search) bestError(subNQN string) error {
	answered := map[string]bool{}
	for _, failure := range s.failures {
		if errors.Is(failure.err, ErrNotFound) {
			answered[failure.path.key.subNQN] = true
		}
	}
	var errs []error
	for _, failure := range s.failures {
		from := failure.path.key.subNQN
		if (subNQN == "" || from == subNQN) && (!answered[from] || errors.Is(failure.err, ErrNotFound)) {
			errs = append(errs, failure.err)
		}
	}
	if !answered[subNQN] && !slices.ContainsFunc(s.discoveryClients, func(d *discoveryClient) bool { return d.services[0].connected }) {
		for _, d := range s.discoveryClients {
			errs = append(errs, d.services[0].err)
		}
	}
	if err := mostRelevant(errs); err != nil {
		return err
	}
	if subNQN != "" {
		return fmt.Errorf("%w: discovery does not list %s for %s", ErrNotFound, subNQN, s.spec.HostNQN)
	}
	return fmt.Errorf("%w: discovery lists no NVMe/TCP subsystem for %s", ErrNotFound, s.spec.HostNQN)
}

// kinds lists the kinds of failure, from the one that an operator should deal with first.
var kinds = []error{ErrChanged, ErrUnsupported, ErrAuthentication, ErrUnreachable, ErrNotFound}

func kindOf(err error) error {
	if at := slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(err, kind) }); at >= 0 {
		return kinds[at]
	}
	return nil
}

// mostRelevant returns the first error of the first kind, or nil if there is none.
func mostRelevant(errs []error) error {
	for _, kind := range kinds {
		if at := slices.IndexFunc(errs, func(err error) bool { return errors.Is(err, kind) }); at >= 0 {
			return errs[at]
		}
	}
	return errors.Join(errs...)
}
