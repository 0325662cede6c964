package remote

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
)

const (
	// subsystemPatience is how long a search that has found its id waits for a subsystem that might have it too.
	subsystemPatience = 2 * time.Second
	// pathPatience is how long it waits for a path that is listed earlier to take a connection. One that does gets
	// subsystemPatience. The path that it settles on is the volume's own, if the paths turn out to be unrelated.
	pathPatience = 100 * time.Millisecond
)

// search finds the namespace for one Attach.
type search struct {
	fabric           *Fabric
	spec             *Spec
	discoveryClients []*discoveryClient
	refreshed        []func() bool // nil until the discovery logs are asked for again

	paths    map[connKey]*path // those tried so far; kept open until the volume has its own reference
	results  chan lookupResult
	order    []*path // as listed
	pending  []*path
	found    []lookupResult
	failures []lookupResult

	answered   map[string]bool // the subsystems that have said whether they have the id
	lastAnswer time.Time
	everywhere bool // hints rule nothing out any more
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
		paths: map[connKey]*path{}, results: make(chan lookupResult), answered: map[string]bool{},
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

// run looks in the subsystem that the spec names. If it names none, the volume must be in just one.
func (s *search) run(ctx context.Context) (lookupResult, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	named := s.spec.SubNQN
	if err := s.collect(ctx); err != nil {
		if errors.Is(err, ErrNotFound) && named != "" {
			if other := s.fabric.seenElsewhere(s.spec); other != "" {
				err = fmt.Errorf("%w: %s is in %s, not in %s", ErrWrongSubsystem, uuid.UUID(s.spec.ID), other, named)
			}
		}
		return lookupResult{}, err
	}
	if subsystems := s.foundIn(); len(subsystems) > 1 {
		return lookupResult{}, fmt.Errorf("%w: the id %s is ambiguous, since it is in %s; name the subsystem",
			ErrInvalid, uuid.UUID(s.spec.ID), strings.Join(subsystems, " and in "))
	}
	return slices.MinFunc(s.found, func(a, b lookupResult) int { return slices.Index(s.order, a.path) - slices.Index(s.order, b.path) }), nil
}

func (s *search) foundIn() (subsystems []string) {
	for _, found := range s.found {
		subsystems = append(subsystems, found.path.key.subNQN)
	}
	slices.Sort(subsystems)
	return slices.Compact(subsystems)
}

// collect tries all paths at once, as discovery reveals them. It succeeds once one has the namespace, and the others
// that matter have answered or have had their time.
func (s *search) collect(ctx context.Context) error {
	for {
		discovered, patience, err := s.advance(ctx)
		if err != nil || len(s.found) > 0 && patience == 0 {
			return err
		}
		var enough <-chan time.Time
		if len(s.found) > 0 {
			if deadline, ok := ctx.Deadline(); ok {
				patience = min(patience, time.Until(deadline)/2)
			}
			left := time.Until(s.lastAnswer.Add(patience))
			if left <= 0 {
				return nil
			}
			enough = time.After(left)
		}
		select {
		case result := <-s.results:
			s.record(result)
		case <-discovered:
		case <-enough:
		case <-ctx.Done():
			return fmt.Errorf("%w: no answer about volume %s: %w", ErrUnreachable, uuid.UUID(s.spec.ID), ctx.Err())
		}
	}
}

func (s *search) record(result lookupResult) {
	s.pending, s.lastAnswer = without(s.pending, result.path), time.Now()
	key := result.path.key
	if result.err == nil {
		s.found, s.answered[key.subNQN] = append(s.found, result), true
		return
	}
	s.failures = append(s.failures, result)
	if errors.Is(result.err, ErrNotFound) && result.session != nil {
		s.answered[key.subNQN] = true
		s.fabric.recordScan(key)
	}
}

// advance starts a look-up on each new path. It fails if there is nothing left to wait for. Once the namespace is
// found, patience is how long to wait for the next answer.
func (s *search) advance(ctx context.Context) (discovered <-chan struct{}, patience time.Duration, err error) {
	f := s.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.ctx.Err() != nil {
		return nil, 0, errClosed
	}
	s.tryListed(ctx)
	if len(s.found) > 0 {
		return f.discovered.next(), s.patience(), nil
	}
	if len(s.pending) == 0 && !s.everywhere {
		s.everywhere = true
		s.tryListed(ctx)
	}
	if len(s.pending) == 0 && s.logsAreFresh() {
		return nil, 0, s.bestError(s.spec.SubNQN)
	}
	return f.discovered.next(), 0, nil
}

func (s *search) tryListed(ctx context.Context) {
	for _, endpoint := range s.spec.Paths {
		s.try(ctx, s.spec.SubNQN, endpoint)
	}
	for _, d := range s.discoveryClients {
		subsystems := []string{s.spec.SubNQN}
		if s.spec.SubNQN == "" {
			subsystems = slices.DeleteFunc(slices.Sorted(maps.Keys(d.listings)), func(listed string) bool {
				return !s.everywhere && s.fabric.hints.rulesOut(s.spec, listed)
			})
		}
		for _, listed := range subsystems {
			for _, endpoint := range d.endpointsOf(listed, s.spec.Settings) {
				s.try(ctx, listed, endpoint)
			}
		}
	}
}

func (s *search) patience() (patience time.Duration) {
	unheard := func(d *discoveryClient) bool {
		return slices.ContainsFunc(d.services, func(service *service) bool { return service.answered == 0 })
	}
	if s.spec.SubNQN == "" && slices.ContainsFunc(s.discoveryClients, unheard) ||
		slices.ContainsFunc(s.pending, func(p *path) bool { return !s.answered[p.key.subNQN] }) {
		return subsystemPatience
	}
	for _, p := range s.order {
		if slices.Contains(s.pending, p) {
			if p.dialed.Load() {
				return subsystemPatience
			}
			patience = pathPatience
		}
		if slices.ContainsFunc(s.found, func(found lookupResult) bool { return found.path == p }) {
			break
		}
	}
	return patience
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
	if s.paths[key] != nil || slices.Contains(s.spec.Disabled, endpoint) {
		return
	}
	p := s.fabric.acquirePath(key, s.spec.Settings)
	s.paths[key] = p
	s.order, s.pending = append(s.order, p), append(s.pending, p)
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
