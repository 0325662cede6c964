package host

import (
	"context"
	"os"
	"path/filepath"
	"time"
	"unsafe"
)

// transport is the connection to a device: vfio-user or a doorbell window.
type transport interface {
	resources() *resources
	read(ctx context.Context, offset uint32, size int) (uint64, error)
	write(ctx context.Context, offset uint32, size int, value uint64) error
	// notify makes the device look at a doorbell that now holds value.
	notify(index, value uint32)
	// route prepares an interrupt vector for await.
	route(ctx context.Context, vector uint16) error
	// await reports whether the vector fired, within timeout or since the last call.
	await(vector uint16, timeout time.Duration) bool
	reset(ctx context.Context) error
	// err returns why the device is out of reach, if it is.
	err() error
	close()
}

// resources is the memory, interrupts and doorbells that a transport provides.
type resources struct {
	memory  Buffer
	file    *os.File // behind memory
	vectors int
	// doorbells is nil if every doorbell write needs notify. eventIndexes is nil if none does.
	doorbells, eventIndexes []uint32
}

// dial takes a vfio-user socket, a window, or the directory that holds either.
func dial(ctx context.Context, path string, options Options) (transport, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		if window := filepath.Join(path, "window"); isRegular(window) {
			return dialWindow(ctx, window, options)
		}
		path = filepath.Join(path, "cntrl")
	}
	if isRegular(path) {
		return dialWindow(ctx, path, options)
	}
	return dialVFIO(ctx, path, options)
}

func isRegular(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// view returns shared memory as the entries that it holds.
func view[T any](memory []byte) []T {
	var entry T
	return unsafe.Slice((*T)(unsafe.Pointer(&memory[0])), len(memory)/int(unsafe.Sizeof(entry)))
}
