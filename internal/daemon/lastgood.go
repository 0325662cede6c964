package daemon

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
)

// The daemon's own entries in the descriptor store. Both hold keys.
const (
	settingsName = "daemon.settings"
	imageName    = "daemon.state"
)

// diskPatience is how long waiting hosts are kept for a file that hangs.
const diskPatience = 4 * time.Second

var errHangs = fmt.Errorf("the disk has not answered in %v", diskPatience)

// lastGood is what the predecessor ran on.
type lastGood struct {
	config *config.Config
	image  *store.Image
}

// takeLastGood returns nil if there are no hosts to adopt, or if the predecessor left nothing usable.
func takeLastGood(descriptors handover.Store) (*lastGood, error) {
	settings, hasSettings := handover.TakeBytes(descriptors, settingsName)
	defer clear(settings)
	image, hasImage := handover.TakeBytes(descriptors, imageName)
	defer clear(image)
	if !hasSettings || !hasImage || len(descriptors.Names("")) == 0 {
		// Neither may be paired with the other that this process will leave.
		descriptors.Remove(settingsName)
		descriptors.Remove(imageName)
		return nil, nil
	}
	var (
		last                lastGood
		configErr, imageErr error
	)
	last.config, configErr = config.Restore(settings)
	last.image, imageErr = store.ParseImage(image)
	if err := errors.Join(configErr, imageErr); err != nil {
		return nil, err
	}
	return &last, nil
}

// startOrFallBack starts on the configuration that load gives. If that fails while hosts wait, it starts on the last good one.
func startOrFallBack(load func() (*config.Config, error), options Options) (*Daemon, error) {
	last, lastErr := takeLastGood(options.Store)
	loadAndCheck := func() (*config.Config, error) {
		c, err := load()
		if err != nil {
			return nil, err
		}
		return c, c.Check()
	}
	if last == nil {
		c, err := loadAndCheck()
		if err != nil {
			return nil, err
		}
		d := newDaemon(c, options)
		if lastErr != nil {
			d.log.Warn("cannot read the last good configuration", zap.Error(lastErr))
		}
		return d.launch(d.openAnyState)
	}

	c, refusal := patiently(loadAndCheck, func(*config.Config) {})
	if refusal == nil && c.RunDir != last.config.RunDir {
		refusal = fmt.Errorf("run_dir: %s: %w", c.RunDir, errRunDirMoved)
	}
	if refusal == nil {
		var d *Daemon
		if d, refusal = newDaemon(c, options).launch(func() (openState, error) { return last.resumeOn(c) }); refusal == nil {
			return d, nil
		}
	}
	d := newDaemon(last.config, options)
	d.trouble.config = refusal
	d, err := d.launch(func() (openState, error) {
		opened, err := openState{}, refusal
		if hung := errors.Is(refusal, errHangs) && c != nil && c.StateDir == last.config.StateDir; !hung {
			opened, err = last.resume(last.config.StateDir, store.Keys{Held: last.image.MasterKey, AllowUnreadable: last.config.Keys.LockUnreadable})
		}
		if err != nil {
			d.trouble.state = err
			opened.store, opened.state, err = last.image.ReadOnly(fmt.Errorf("no change can be stored until the state folder is mended and npid restarted: %w", err))
		}
		return opened, err
	})
	if err != nil {
		return nil, fmt.Errorf("%w; and on the last good configuration: %w", refusal, err)
	}
	return d, nil
}

var errRunDirMoved = errors.New("the devices in use are in another run folder; to move it, stop npid first")

type openState struct {
	store *store.Store
	state *store.State
}

func (l *lastGood) resume(dir string, keys store.Keys) (openState, error) {
	opened, err := patiently(func() (opened openState, err error) {
		opened.store, opened.state, err = l.image.Resume(dir, keys)
		return opened, err
	}, func(late openState) { late.store.Close() })
	if err == nil {
		// The state may have moved to a new master key, and the start may yet fail.
		opened.store.Mirror(func(text []byte) {
			if image, err := store.ParseImage(text); err == nil {
				l.image = image
			}
		})
		opened.store.Mirror(nil)
	}
	return opened, err
}

// patiently gives up on work that a disk holds up. If it succeeds later, its result goes to discard.
func patiently[T any](work func() (T, error), discard func(T)) (none T, _ error) {
	type outcome struct {
		value T
		err   error
	}
	done, gaveUp := make(chan outcome), make(chan struct{})
	go func() {
		value, err := work()
		select {
		case done <- outcome{value, err}:
		case <-gaveUp:
			if err == nil {
				discard(value)
			}
		}
	}()
	select {
	case o := <-done:
		return o.value, o.err
	case <-time.After(diskPatience):
		close(gaveUp)
		return none, errHangs
	}
}

func (d *Daemon) keepSettings() {
	settings, _ := d.config.Snapshot() // keep reports a failure.
	defer clear(settings)
	d.keep(settingsName, settings)
}

// keep replaces an entry. If it cannot, it leaves none, which is safer than an outdated one.
func (d *Daemon) keep(name string, content []byte) {
	err := errors.New("it cannot be read")
	if content != nil {
		err = handover.PutBytes(d.descriptors, name, content)
	}
	if err != nil {
		d.descriptors.Remove(name)
		d.log.Error("the next process will have no last good configuration to fall back on", zap.String("entry", name), zap.Error(err))
	}
}

// trouble is what is wrong with the daemon itself. It is fixed once the daemon has started.
type trouble struct {
	config  error    // why the new configuration is not in use
	state   error    // why the state is in memory only
	unknown []string // the devices and keys that were handed over, and that the state does not know
}

func (t *trouble) problems() (all []string) {
	oneLine := func(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }
	if t.config != nil {
		all = append(all, "npid runs on its last good configuration, which a stop or a reboot will lose; mend this, then reload: "+oneLine(t.config))
	}
	if t.state != nil {
		all = append(all, "npid runs on a copy of its state in memory, and refuses changes; mend this, then reload: "+oneLine(t.state))
	}
	if len(t.unknown) > 0 {
		all = append(all, "the state does not know these devices and keys, so their hosts wait; mend state_dir, then reload: "+strings.Join(t.unknown, ", "))
	}
	return all
}
