package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/npid-project/npid/tcp"
)

// path is one address of a subsystem, for one host NQN. All volumes there
// share it. The fabric's mutex guards it.
type path struct {
	reconnector
	work signal // there is something to check

	users       int
	volumePaths []*volumePath
	session     *session // nil while it is down
	sessions    uint64
	settled     notifier // a connect succeeded, or the path failed
}

func (f *Fabric) acquirePath(key connKey, settings func(Target) Settings) *path {
	wanted := settings(key.target())
	for _, p := range f.paths[key] {
		if reflect.DeepEqual(p.settings, wanted) {
			p.users++
			return p
		}
	}
	p := &path{work: newSignal(), users: 1}
	f.paths[key] = append(f.paths[key], p)
	p.start(f, key, wanted, p)
	return p
}

func (p *path) release() {
	if p.users--; p.users > 0 {
		return
	}
	p.stop()
	if removeFrom(p.fabric.paths, p.key, p); len(p.fabric.paths) == 0 {
		p.fabric.hints = hints{}
	}
}

// addVolume makes v a user of the path. It takes over the reference that acquirePath gave the caller.
func (p *path) addVolume(v *Volume) *volumePath {
	vp := &volumePath{volume: v, path: p}
	p.volumePaths = append(p.volumePaths, vp)
	p.work.raise()
	return vp
}

func (p *path) removeVolume(vp *volumePath) {
	p.volumePaths, vp.removed = without(p.volumePaths, vp), true
	p.release()
}

// serve implements connUser.
func (p *path) serve(ctx context.Context) error {
	s, err := openSession(ctx, p)
	if err != nil {
		return err
	}
	defer p.onLinkDown(s.fail)()
	f := p.fabric
	f.mu.Lock()
	p.session = s
	p.sessions++
	p.settled.broadcast()
	f.mu.Unlock()

	err = newScanner(p, s).run(ctx)
	if ctx.Err() != nil {
		s.drainAndShutDown(f.ctx)
	}
	s.fail(cmp.Or(err, tcp.ErrClosed))
	return err
}

// failed implements connUser.
func (p *path) failed() {
	p.session = nil
	p.settled.broadcast()
	for _, vp := range p.volumePaths {
		lost := vp.route != nil
		vp.dropRoute()
		vp.checked, vp.refusal = false, nil
		vp.volume.publish()
		vp.volume.pathFailed(lost)
	}
}

// lookUp asks the target for a namespace.
func (p *path) lookUp(ctx context.Context, id [16]byte) lookupResult {
	result := lookupResult{path: p}
	for range 2 { // A connection may turn out to have been dead.
		if result.session, result.err = p.nextSession(ctx, result.session); result.err != nil {
			break
		}
		if result.namespace, result.err = result.session.namespaceCache.find(ctx, id, 0, true); result.err == nil {
			result.err = result.namespace.checkAttach()
		}
		if result.err == nil {
			break
		}
		result.err = p.explain(result.err)
		if result.session.err() == nil {
			break
		}
	}
	return result
}

// nextSession waits for a session other than dead. If a fresh attempt to connect fails, it returns that error.
func (p *path) nextSession(ctx context.Context, dead *session) (*session, error) {
	f := p.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	for attempted := false; p.session == nil || p.session == dead; {
		if attempted && p.session == nil {
			return nil, p.err
		}
		if attempted = p.session == nil; attempted {
			p.retry.raise()
		}
		if err := f.await(ctx, &p.settled); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
		}
	}
	return p.session, nil
}

// isRefusal reports whether err is about one namespace, and not about the connection.
func isRefusal(err error) bool {
	return errors.Is(err, ErrNotFound) || errors.Is(err, ErrUnsupported) || errors.Is(err, ErrChanged)
}
