package hostmem

import (
	"errors"
	"math"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/faulttest"
)

// add maps two pages of a new file at an address.
func add(t *testing.T, s *Space, address uint64) *Range {
	t.Helper()
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	must(t, err)
	defer unix.Close(fd)
	must(t, unix.Ftruncate(fd, 2*alignment))
	r, err := Open(Mapping{Address: address, Size: 2 * alignment, FD: fd, Readable: true, Writable: true})
	must(t, err)
	t.Cleanup(r.Close)
	s.Change(func(table *Table) { must(t, table.Insert(r)) })
	s.Settle()
	return r
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestStartedIOKeepsRemovedMemoryUntilEveryChangeSettles(t *testing.T) {
	s := NewSpace(nil)
	r := add(t, s, 0)
	s.Change(func(table *Table) {
		_, err := table.Remove(0, math.MaxUint64)
		must(t, err)
	})
	s.Change(func(*Table) {})
	if s.Table().Resolve(0, 1, false) != nil {
		t.Error("new I/O reaches the memory")
	}
	if len(s.Settle()) > 0 || s.Resolve(0, 1, false) == nil {
		t.Error("the memory went before the last change settled")
	}
	if removed := s.Settle(); len(removed) != 1 || removed[0] != r || s.Resolve(0, 1, false) != nil {
		t.Errorf("the memory is still there, or the wrong ranges went: %v", removed)
	}
}

func TestRemoveCutsNoRange(t *testing.T) {
	s := NewSpace(nil)
	add(t, s, 0)
	add(t, s, 2*alignment)
	for _, span := range [][2]uint64{{0, 3*alignment - 1}, {alignment, 4*alignment - 1}, {1, 0}} {
		s.Change(func(table *Table) {
			if _, err := table.Remove(span[0], span[1]); !errors.Is(err, unix.EINVAL) {
				t.Errorf("removing %#x gave %v", span, err)
			}
		})
		if len(s.Settle()) > 0 || len(s.Table().Ranges()) != 2 {
			t.Fatalf("removing %#x took a range", span)
		}
	}
}

func TestOnlyAFaultInTheHostsMemoryIsContained(t *testing.T) {
	faults := 0
	s := NewSpace(func() { faults++ })
	theirs, ours := faulttest.Map(t, 64<<10), faulttest.Map(t, 64<<10)
	s.Change(func(table *Table) { table.Pages = [][]byte{theirs.Bytes} })
	panics := func(m *faulttest.Memory) (panicked bool) {
		m.Truncate(t, 0)
		defer func() { panicked = recover() != nil }()
		defer s.Contain(PanicOnFault())
		m.Bytes[0] = 1
		return false
	}
	if panics(theirs) || !panics(ours) || faults != 1 {
		t.Errorf("the wrong fault was contained; %d were reported", faults)
	}
}
