// Package store keeps devices and volumes in a bbolt file, so that what was
// acknowledged outlives a crash or a reboot.
//
// The file has three buckets. "devices" and "volumes" hold a JSON record each,
// by name and by id. "meta" holds the format version, the daemon's host id, and
// a digest of all records, because bbolt does not check its data pages. A
// fourth, "objects", is there once an API has stored an [Object]. Keys
// and secrets are only ever written sealed with AES-256-GCM under the master key.
//
// Any goroutine may use a Store.
package store

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"
	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/dirlock"
)

// FormatVersion rises whenever an older release could misread the file.
const FormatVersion = 1

// FileName is the state file's name in the state folder.
const FileName = "state.db"

// LockName is the file there that a daemon locks.
const LockName = "state.lock"

const (
	metaBucket    = "meta"
	devicesBucket = "devices"
	volumesBucket = "volumes"

	formatKey = "format"
	hostKey   = "host_id"
	digestKey = "digest"

	lockWait = time.Second
)

// The errors that need an operator. The state file is left as it was.
var (
	ErrDamaged   = errors.New("the state file is damaged")
	ErrNewer     = errors.New("the state file is from a newer release")
	ErrFull      = errors.New("there is no room for the state file")
	ErrMasterKey = errors.New("the stored keys were wrapped under another master key")
)

// Store is an open state folder.
type Store struct {
	db     *bbolt.DB
	lock   io.Closer
	master *masterKey

	committing sync.Mutex // held while a group is written
	keep       func(image []byte)
	refusal    error // why there can be no more commits
	abandoned  chan struct{}
	abandon    sync.Once

	mu        sync.Mutex
	gathering *group
}

// State is all that a store held when it was opened.
type State struct {
	// HostID is made at the first start, and names this daemon to targets.
	HostID  uuid.UUID
	Devices []Device
	Volumes []Volume
	Objects []Object

	serial uint64 // counts commits
}

// Open locks dir, making it and its files at the first start, and reads the state.
func Open(dir string, keys Keys) (*Store, *State, error) { return open(dir, keys, nil) }

func open(dir string, keys Keys, last *Image) (*Store, *State, error) {
	lock, err := dirlock.Acquire(dir, LockName, 0o700)
	if err != nil {
		return nil, nil, fmt.Errorf("state folder: %w", explainFull(err))
	}
	s := &Store{lock: lock, abandoned: make(chan struct{})}
	state, err := s.open(dir, keys, last)
	if err != nil {
		s.Close()
		return nil, nil, explainFull(err)
	}
	return s, state, nil
}

func (s *Store) open(dir string, keys Keys, last *Image) (*State, error) {
	path := filepath.Join(dir, FileName)
	if isMissing(path) {
		fill := func(tx *bbolt.Tx) error { return initialize(tx, uuid.New()) }
		if last != nil {
			fill = last.fill
		}
		if err := create(path, fill); err != nil {
			return nil, fmt.Errorf("create %s: %w", path, err)
		}
	}
	state, err := read(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if last != nil && (state.HostID != last.HostID || state.serial < last.Serial) {
		return nil, fmt.Errorf("%s: %w, but another or an older one", path, ErrOtherState)
	}
	var resealed []Change
	if s.master, resealed, err = keys.resolve(dir, state.sealedRecords()); err != nil {
		return nil, err
	}
	if s.db, err = bbolt.Open(path, 0o600, &bbolt.Options{Timeout: lockWait}); err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	if len(resealed) > 0 {
		err = s.Commit(resealed...)
	}
	return state, err
}

// create makes the file under another name first, so that a crash leaves it whole or absent.
func create(path string, fill func(*bbolt.Tx) error) error {
	return publish(path, func(draft string) error {
		db, err := bbolt.Open(draft, 0o600, &bbolt.Options{Timeout: lockWait})
		if err != nil {
			return err
		}
		return errors.Join(db.Update(fill), db.Close())
	})
}

func initialize(tx *bbolt.Tx, id uuid.UUID) error {
	for _, name := range []string{metaBucket, devicesBucket, volumesBucket} {
		if _, err := tx.CreateBucket([]byte(name)); err != nil {
			return err
		}
	}
	hostID := []byte(id.String())
	var sum digest
	sum.toggle(metaBucket, []byte(hostKey), hostID)
	meta := tx.Bucket([]byte(metaBucket))
	return errors.Join(
		meta.Put([]byte(formatKey), []byte(strconv.Itoa(FormatVersion))),
		meta.Put([]byte(hostKey), hostID),
		meta.Put([]byte(digestKey), sum[:]))
}

// publish has write make and sync a draft, and then durably renames it to path.
func publish(path string, write func(draft string) error) error {
	draft := path + ".new"
	os.Remove(draft)
	defer os.Remove(draft)
	if err := write(draft); err != nil {
		return err
	}
	if err := os.Rename(draft, path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// Abandon makes commits fail at once, even one that the disk holds up. That one
// may still be written, as if the process had died, so only Close may follow.
func (s *Store) Abandon() { s.abandon.Do(func() { close(s.abandoned) }) }

var errAbandoned = errors.New("the daemon is stopping, and the change may not have been stored")

// Close releases the folder.
func (s *Store) Close() (err error) {
	s.committing.Lock()
	defer s.committing.Unlock()
	if s.db != nil && s.refusal == nil { // Otherwise bbolt may be stuck in a transaction.
		err = s.db.Close()
	}
	if s.lock != nil {
		err = errors.Join(err, s.lock.Close())
	}
	return err
}

// group is the changes that share one transaction.
type group struct {
	changes []Change
	written bool
	err     error
}

// Commit makes all of the changes durable, or none. Calls that arrive while
// one is being written share the next transaction, and so its two syncs.
func (s *Store) Commit(changes ...Change) error {
	s.mu.Lock()
	if s.gathering == nil {
		s.gathering = new(group)
	}
	g := s.gathering
	g.changes = append(g.changes, changes...)
	s.mu.Unlock()

	s.committing.Lock()
	defer s.committing.Unlock()
	if !g.written {
		s.mu.Lock()
		s.gathering = nil
		s.mu.Unlock()
		g.written = true
		g.err = s.write(g)
	}
	return g.err
}

// write leaves the disk to another goroutine, so that it can be abandoned.
func (s *Store) write(g *group) error {
	if s.refusal != nil {
		return s.refusal
	}
	done := make(chan error, 1)
	go func() { done <- s.update(g) }()
	select {
	case err := <-done:
		if errors.Is(err, ErrDamaged) {
			s.refusal = err
		}
		return err
	case <-s.abandoned:
		s.refusal = errAbandoned
		return s.refusal
	}
}

func (s *Store) update(g *group) (err error) {
	// The file is mapped, so a read error, or damage since it was opened, is a fault or a panic.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			err = damaged(p)
		}
	}()
	if err := s.db.Update(g.apply); err != nil {
		return fmt.Errorf("write %s: %w", s.db.Path(), explainFull(err))
	}
	s.mirror()
	return nil
}

func (g *group) apply(tx *bbolt.Tx) error {
	meta := tx.Bucket([]byte(metaBucket))
	sum := digest(meta.Get([]byte(digestKey)))
	for _, change := range g.changes {
		var err error
		if change.bucket == objectsBucket {
			err = applyToObjects(tx, change)
		} else {
			err = change.apply(tx.Bucket([]byte(change.bucket)), &sum)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(meta.SetSequence(meta.Sequence()+1), meta.Put([]byte(digestKey), sum[:]))
}

func (c Change) apply(bucket *bbolt.Bucket, sum *digest) error {
	key := []byte(c.key)
	sum.toggle(c.bucket, key, bucket.Get(key))
	sum.toggle(c.bucket, key, c.value)
	if c.value == nil {
		return bucket.Delete(key)
	}
	return bucket.Put(key, c.value)
}

func explainFull(err error) error {
	for _, full := range []unix.Errno{unix.ENOSPC, unix.EDQUOT, unix.EFBIG} {
		// bbolt passes some errors on as text alone.
		if errors.Is(err, full) || strings.HasSuffix(err.Error(), full.Error()) {
			return fmt.Errorf("%w; free some space and try again (%w)", ErrFull, err)
		}
	}
	return err
}
