package ublk

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/dirlock"
	"github.com/npid-project/npid/internal/host"
)

const (
	reconnectDelay = 200 * time.Millisecond
	// readyAfter bounds how long a volume that is out of reach delays Ready.
	readyAfter = 10 * time.Second
)

// Config says what to serve. Any goroutine may call its functions.
type Config struct {
	Device  string // as host.Open takes it
	Options host.Options
	// Links is the folder for the links to the disks. The default is the device's name under /run/npihost.
	Links string

	// Changed tells that a volume's disk is now served, or has been removed.
	Changed func(volume uuid.UUID, path string, served bool)
	// Ready is called once, when the first volumes have their disks or have had their time.
	Ready func()
	// Warn tells of a problem that does not end the server.
	Warn func(error)
}

type server struct {
	Config
	kernel kernel
	folder string // the device's
	links  links
	ready  func()
}

// Serve gives each of a device's volumes a disk, and removes the disks when ctx ends.
func Serve(ctx context.Context, config Config) error {
	k, err := openLinux(controlPath)
	if err != nil {
		return err
	}
	defer k.control.Close()
	// Freeing memory may need a write to one of the disks, so serving that write must not need a page to be read back.
	if err := unix.Mlockall(unix.MCL_CURRENT | unix.MCL_FUTURE | unix.MCL_ONFAULT); err != nil {
		config.Warn(fmt.Errorf("a shortage of memory may stall the disks: lock memory: %w", err))
	}
	return newServer(k, config).run(ctx)
}

func newServer(k kernel, config Config) *server {
	s := &server{Config: config, kernel: k, folder: deviceFolder(config.Device), links: links(config.Links), ready: sync.OnceFunc(config.Ready)}
	if s.links == "" {
		s.links = links(filepath.Join("/run/npihost", filepath.Base(s.folder)))
	}
	return s
}

// deviceFolder gives every spelling of a device the same name, even while the device is missing.
func deviceFolder(path string) string {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	if name := filepath.Base(path); name == "cntrl" || name == "window" {
		path = filepath.Dir(path)
	}
	return resolve(path)
}

// resolve follows the symbolic links in as much of a path as exists.
func resolve(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path {
		return filepath.Join(resolve(parent), filepath.Base(path))
	}
	return path
}

// mark is how every version recognises a volume's disk, so it must not change.
func (s *server) mark(volume uuid.UUID) uint64 {
	sum := sha256.Sum256(append(volume[:], s.folder...))
	return binary.LittleEndian.Uint64(sum[:])
}

func (s *server) run(ctx context.Context) error {
	lock, err := dirlock.Acquire(string(s.links), ".lock", 0o755)
	if errors.Is(err, dirlock.ErrHeld) {
		return fmt.Errorf("another npihost ublk is using %s; if that serves another device, give this one its own --links", s.links)
	} else if err != nil {
		return err
	}
	defer lock.Close()
	inherited, err := s.links.volumes()
	if err != nil {
		return err
	}
	defer time.AfterFunc(readyAfter, s.ready).Stop()

	// With no disks that wait, a device that cannot be reached is more likely a mistake than an outage.
	patient, reported := len(inherited) > 0, ""
	for ctx.Err() == nil {
		var c *host.Controller
		if c, err = host.Open(ctx, s.Device, s.Options); err == nil {
			if c.IsVirtio() {
				c.Abandon()
				return fmt.Errorf(`%s is a virtio-blk device, and ublk needs an NVMe one, such as "npictl device create pf0vf0" makes`, s.Device)
			}
			patient, reported = true, ""
			err = s.runSession(ctx, c)
		}
		if ctx.Err() != nil {
			break
		}
		if !patient {
			return err
		}
		if err.Error() != reported {
			reported = err.Error()
			s.Warn(fmt.Errorf("I/O waits until the device is back: %w", err))
		}
		_ = sleep(ctx, reconnectDelay)
	}
	if !errors.Is(err, errUnflushed) {
		err = nil
	}
	return errors.Join(err, s.removeDevicesExcept(func(uuid.UUID) bool { return false }))
}

func (s *server) removeDevicesExcept(keep func(volume uuid.UUID) bool) error {
	volumes, err := s.links.volumes()
	for _, volume := range volumes {
		if !keep(volume) {
			err = errors.Join(err, s.removeDevice(volume))
		}
	}
	return err
}

// removeDevice removes a device that has no server, which fails the I/O that waits for one.
func (s *server) removeDevice(volume uuid.UUID) error {
	info, _, err := s.kernel.find(s.mark(volume))
	if err == nil && info != nil {
		err = s.kernel.stop(info.id)
	}
	if err == nil {
		err = s.links.remove(volume) // before the number can pass to another volume
	}
	if err == nil && info != nil {
		if err = s.kernel.release(info.id); err == nil {
			s.Changed(volume, diskPath(info.id), false)
		}
	}
	if err != nil {
		return fmt.Errorf("remove the disk of volume %s: %w", volume, err)
	}
	return nil
}

func (s *server) warn(volume uuid.UUID, err error) { s.Warn(fmt.Errorf("volume %s: %w", volume, err)) }

func (s *server) warnOf(err error) {
	if err != nil {
		s.Warn(err)
	}
}
