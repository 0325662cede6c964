package store

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Inspect reads the state in dir, which a daemon may be using, and changes nothing.
// Without a state file, the state is empty.
func Inspect(dir string) (state *State, err error) {
	path := filepath.Join(dir, FileName)
	if isMissing(path) {
		return new(State), nil
	}
	const attempts = 5 // A commit can tear the copy.
	for range attempts {
		if state, err = readCopy(path); !errors.Is(err, ErrDamaged) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return state, nil
}

// readCopy reads a copy in memory, since bbolt would wait for the daemon's lock on the file.
func readCopy(path string) (*State, error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0) // as the daemon must
	if err != nil {
		return nil, err
	}
	defer file.Close()
	fd, err := unix.MemfdCreate("npid-state", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	duplicate := os.NewFile(uintptr(fd), path)
	defer duplicate.Close()
	if _, err := io.Copy(duplicate, file); err != nil {
		return nil, err
	}
	return read(fmt.Sprint("/proc/self/fd/", fd))
}

// Check says why the keys would not open the secrets in the state that Inspect read from dir.
func (k Keys) Check(dir string, state *State) error {
	_, _, err := k.unseal(dir, state.sealedRecords())
	return err
}
