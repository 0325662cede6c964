// Package dirlock keeps two daemons out of one folder.
package dirlock

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// ErrHeld means that another daemon has the folder.
var ErrHeld = errors.New("another npid is using it")

// Acquire makes dir if it is missing, and holds a lock on the file of that name
// in it until Close or until the process ends.
func Acquire(dir, name string, mode fs.FileMode) (io.Closer, error) {
	if err := os.MkdirAll(dir, mode); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(dir+"/"+name, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		file.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = ErrHeld
		}
		return nil, fmt.Errorf("%s: %w", dir, err)
	}
	return lock{file}, nil
}

// IsHeld reports whether a daemon holds that lock. It makes nothing.
func IsHeld(dir, name string) bool {
	file, err := os.Open(dir + "/" + name)
	if err != nil {
		return false
	}
	defer lock{file}.Close()
	return errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

type lock struct{ file *os.File }

// Close unlocks first, because a child between fork and exec shares the open file.
func (l lock) Close() error {
	return errors.Join(unix.Flock(int(l.file.Fd()), unix.LOCK_UN), l.file.Close())
}
