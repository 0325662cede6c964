package rig

import (
	"testing"

	"github.com/npid-project/npid/internal/target"
)

// Target is the project's own NVMe/TCP target, in the test's process.
type Target struct {
	Address   string
	VolumeIDs []string

	running *target.Target
}

// StartTarget serves volumes of 8 MiB from memory until the test ends.
func StartTarget(t testing.TB, volumes int) *Target {
	t.Helper()
	return StartTargetWith(t, make([]int, volumes)...)
}

// StartTargetWith is StartTarget with one volume for each block size. Zero is the target's default.
func StartTargetWith(t testing.TB, blockBytes ...int) *Target {
	t.Helper()
	namespaces := make([]target.Namespace, len(blockBytes))
	for i := range namespaces {
		namespaces[i] = target.Namespace{Bytes: 8 << 20, BlockBytes: blockBytes[i]}
	}
	return startTarget(t, namespaces)
}

// StartTargetOf is StartTarget with one volume of that size.
func StartTargetOf(t testing.TB, bytes uint64) *Target {
	t.Helper()
	return StartTargetOfBlocks(t, bytes, 0)
}

// StartTargetOfBlocks is StartTargetOf with a block size.
func StartTargetOfBlocks(t testing.TB, bytes uint64, blockBytes int) *Target {
	t.Helper()
	return startTarget(t, []target.Namespace{{Bytes: bytes, BlockBytes: blockBytes}})
}

func startTarget(t testing.TB, namespaces []target.Namespace) *Target {
	t.Helper()
	running, err := target.Start(target.Config{Namespaces: namespaces})
	must(t, err)
	t.Cleanup(func() { must(t, running.Close()) })
	started := &Target{Address: running.Address(), running: running}
	for _, namespace := range running.Namespaces {
		started.VolumeIDs = append(started.VolumeIDs, namespace.UUID.String())
	}
	return started
}
