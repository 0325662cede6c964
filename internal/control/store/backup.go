package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"go.etcd.io/bbolt"

	"github.com/npid-project/npid/internal/dirlock"
)

// Backup copies the state in dir, which a daemon may be using, into a new folder that a daemon can start on.
// It reports whether it copied a master key.
func Backup(dir, to string, withMasterKey bool) (state *State, keyCopied bool, err error) {
	if err := os.Mkdir(to, 0o700); err != nil {
		return nil, false, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, os.RemoveAll(to))
		}
	}()
	// The state file comes last, so that a backup which has it is whole.
	if withMasterKey {
		key, err := os.ReadFile(filepath.Join(dir, MasterKeyName))
		defer clear(key)
		if keyCopied = err == nil; keyCopied {
			err = publish(filepath.Join(to, MasterKeyName), func(draft string) error { return writeSynced(draft, key) })
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, false, err
		}
	}
	err = publish(filepath.Join(to, FileName), func(draft string) (err error) {
		const attempts = 20 // A commit can tear the copy.
		for range attempts {
			if state, err = copyChecked(filepath.Join(dir, FileName), draft); !errors.Is(err, ErrDamaged) {
				break
			}
		}
		return err
	})
	return state, keyCopied, err
}

// copyChecked writes the records into a fresh file, so that no free page brings the secrets of a detached volume along.
func copyChecked(path, to string) (*State, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	raw := to + ".raw"
	defer os.Remove(raw)
	if err := os.WriteFile(raw, content, 0o600); err != nil {
		return nil, err
	}
	if _, err := read(raw); err != nil {
		return nil, err
	}
	source, err := bbolt.Open(raw, 0, &bbolt.Options{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	defer source.Close()
	fresh, err := bbolt.Open(to, 0o600, nil)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(bbolt.Compact(fresh, source, 0), fresh.Close()); err != nil {
		return nil, err
	}
	return read(to)
}

func writeSynced(path string, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Sync(), file.Close())
}

// Edit commits what edit makes of the state in dir, unless a daemon is using it. It needs no master key, and makes no state.
func Edit(dir string, edit func(*State) ([]Change, error)) error {
	path := filepath.Join(dir, FileName)
	if _, err := os.Stat(path); err != nil {
		return err
	}
	s := &Store{abandoned: make(chan struct{})}
	defer s.Close()
	// A lock file of root's would keep the daemon out, so a folder that has none gets none.
	// There, bbolt's own lock keeps this apart from a daemon that starts meanwhile.
	if !isMissing(filepath.Join(dir, LockName)) {
		lock, err := dirlock.Acquire(dir, LockName, 0o700)
		if err != nil {
			return err
		}
		s.lock = lock
	}
	state, err := read(path)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	changes, err := edit(state)
	if err != nil {
		return err
	}
	if s.db, err = bbolt.Open(path, 0o600, &bbolt.Options{Timeout: lockWait}); err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	return s.Commit(changes...)
}
