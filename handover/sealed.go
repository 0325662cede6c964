package handover

import (
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// PutBytes stores content in a sealed file in memory, so it may hold keys.
func PutBytes(store Store, name string, content []byte) error {
	fd, err := unix.MemfdCreate("npid-key", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	if _, err := file.Write(content); err != nil {
		return err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL); err != nil {
		return err
	}
	return store.Put(name, fd)
}

// TakeBytes returns what a predecessor gave PutBytes.
func TakeBytes(store Store, name string) (content []byte, ok bool) {
	fd, ok := store.Take(name)
	if !ok {
		return nil, false
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	content, err := io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64)) // Every process shares the file's own offset.
	return content, err == nil
}
