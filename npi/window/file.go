package window

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/windowfile"
)

// file is one host's window and bell.
type file struct {
	fd, bell    int
	bellInode   uint64
	memoryBytes uint64
	mapping     []byte              // the control area only: the function maps the DMA area
	control     *windowfile.Control // for guard alone
}

// temporary is the path at which a file is made, so that a host never finds it half done.
func temporary(path string) string { return path + ".new" }

// createFile makes a window and its bell, each at its temporary path.
func createFile(path string, memoryBytes uint64, vectors int) (_ *file, err error) {
	f := &file{fd: -1, bell: -1, memoryBytes: memoryBytes}
	defer func() {
		if err != nil {
			f.close()
		}
	}()
	bell, err := f.createBell(temporary(path + windowfile.BellSuffix))
	if err != nil {
		return nil, err
	}
	f.bellInode = bell.Ino
	header := &windowfile.Header{MemoryBytes: memoryBytes, BellInode: bell.Ino, Vectors: uint32(vectors)}
	if f.fd, err = createWithHeader(temporary(path), modeBeside(bell), header, windowfile.StateOffered); err != nil {
		return nil, err
	}
	if err := unix.Ftruncate(f.fd, int64(windowfile.ControlBytes+memoryBytes)); err != nil {
		return nil, &fs.PathError{Op: "resize", Path: path, Err: err}
	}
	return f, f.mapControl()
}

func (f *file) createBell(path string) (stat *unix.Stat_t, err error) {
	_ = os.Remove(path) // A predecessor may have left it.
	stat = new(unix.Stat_t)
	// Only the owner may read: a second reader would hide the daemon's absence.
	if err = unix.Mkfifo(path, 0o620); err == nil {
		f.bell, err = unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	}
	if err == nil {
		err = unix.Fstat(f.bell, stat)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "create", Path: path, Err: err}
	}
	return stat, nil
}

// modeBeside gives the group access to the window only if the umask let it write to the bell.
func modeBeside(bell *unix.Stat_t) uint32 {
	if bell.Mode&unix.S_IWGRP != 0 {
		return 0o660
	}
	return 0o600
}

func createWithHeader(path string, mode uint32, header *windowfile.Header, state uint32) (int, error) {
	copy(header.Magic[:], windowfile.Magic)
	header.Version = windowfile.Version
	header.State.Store(state)
	_ = os.Remove(path)
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, mode)
	if err != nil {
		return -1, &fs.PathError{Op: "create", Path: path, Err: err}
	}
	if _, err := unix.Write(fd, unsafe.Slice((*byte)(unsafe.Pointer(header)), unsafe.Sizeof(*header))); err != nil {
		_ = unix.Close(fd)
		return -1, &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return fd, nil
}

// publish moves the temporary files into place. A host that comes between the two finds that they do not belong together.
func publish(path string) error {
	bell := path + windowfile.BellSuffix
	if err := os.Rename(temporary(path), path); err != nil {
		return err
	}
	return os.Rename(temporary(bell), bell)
}

// hide puts a bare header in the window's place, so that nobody else can open the host's memory.
func (f *file) hide(path string) error {
	var bell unix.Stat_t
	if err := unix.Fstat(f.bell, &bell); err != nil {
		return err
	}
	fd, err := createWithHeader(temporary(path), modeBeside(&bell), new(windowfile.Header), windowfile.StateTaken)
	if err != nil {
		return err
	}
	_ = unix.Close(fd)
	return os.Rename(temporary(path), path)
}

func unpublish(path string) (err error) {
	bell := path + windowfile.BellSuffix
	for _, name := range []string{path, bell, temporary(path), temporary(bell)} {
		if e := os.Remove(name); !errors.Is(e, fs.ErrNotExist) {
			err = errors.Join(err, e)
		}
	}
	return err
}

func (f *file) mapControl() (err error) {
	f.mapping, err = unix.Mmap(f.fd, 0, windowfile.ControlBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the window: %w", err)
	}
	f.control = windowfile.At(f.mapping)
	return nil
}

// hasHost reports whether the bell has a writer, or had one that left a message. It consumes one.
func (f *file) hasHost() bool {
	n, err := unix.Read(f.bell, make([]byte, 1))
	return n > 0 || errors.Is(err, unix.EAGAIN)
}

// guard runs access, and returns false if it touched a part of the control area that the host has cut off.
// Even taking a field's address needs it: Go checks a pointer for nil by reading through it.
func (f *file) guard(access func(*windowfile.Control)) (intact bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		p := recover()
		fault, isFault := p.(interface{ Addr() uintptr })
		if p != nil && (!isFault || fault.Addr()-uintptr(unsafe.Pointer(f.control)) >= windowfile.ControlBytes) {
			panic(p)
		}
	}()
	access(f.control)
	return true
}

// revoke tells a host that is still there that nobody will answer.
func (f *file) revoke() {
	f.guard(func(c *windowfile.Control) { c.Header.State.Store(windowfile.StateRevoked) })
}

func (f *file) close() {
	// Those that were never made refuse harmlessly.
	_ = unix.Munmap(f.mapping)
	_ = unix.Close(f.fd)
	_ = unix.Close(f.bell)
}
