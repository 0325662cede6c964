package accel_test

import (
	"errors"
	"os"
	"runtime/debug"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/faulttest"
)

type flatSpace struct {
	memory     []byte
	ownsFaults bool
}

func (s *flatSpace) Fault(uintptr) bool { return s.ownsFaults }

func (s *flatSpace) Resolve(address uint64, length int, _ bool) []byte {
	rest := s.memory[min(address, uint64(len(s.memory))):]
	return rest[:min(length, len(rest))]
}

func TestRegionReadsAndWritesAcrossExtents(t *testing.T) {
	space := &flatSpace{memory: []byte("0123456789")}
	region := accel.Region{Space: space, Extents: []accel.Extent{{7, 3}, {5, 0}, {0, 2}, {4, 2}}}
	got := make([]byte, 5)
	if err := region.Read(got, 1); err != nil || string(got) != "89014" {
		t.Errorf("read %q (%v)", got, err)
	}
	if err := region.Write([]byte("abcd"), 3); err != nil || string(space.memory) != "ab23cd6789" {
		t.Errorf("wrote %q (%v)", space.memory, err)
	}
	for _, r := range []accel.Region{region, {}, {Bytes: make([]byte, 7)}} {
		if !errors.Is(r.Read(got, 3), accel.ErrUnmapped) || !errors.Is(r.Write(got, 3), accel.ErrUnmapped) {
			t.Errorf("%+v allowed access past its end", r)
		}
	}
}

func TestRegionContainsOnlyTheFaultsOfItsSpace(t *testing.T) {
	memory := faulttest.Map(t, os.Getpagesize())
	memory.Truncate(t, 0)
	space := &flatSpace{memory: memory.Bytes, ownsFaults: true}
	region := accel.Region{Space: space, Extents: []accel.Extent{{0, 64}}}
	data := make([]byte, 64)
	if !errors.Is(region.Read(data, 0), accel.ErrFault) || !errors.Is(region.Write(data, 0), accel.ErrFault) {
		t.Error("a truncated file did not give ErrFault")
	}
	if debug.SetPanicOnFault(false) {
		t.Error("the goroutine was left panicking on faults")
	}
	space.ownsFaults = false
	if faulttest.Address(func() { _ = region.Read(data, 0) }) == 0 {
		t.Error("a fault outside the space was swallowed")
	}
}
