package hostmem

import (
	"errors"
	"math"
	"math/rand/v2"
	"strconv"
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
	r, err := new(Files).Open(Mapping{Address: address, Size: 2 * alignment, FD: fd, Readable: true, Writable: true}, 1)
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
		_, _, err := table.Remove(0, math.MaxUint64)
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

func TestRemoveCutsNoPage(t *testing.T) {
	s := NewSpace(nil)
	add(t, s, 0)
	add(t, s, 2*alignment)
	for _, span := range [][2]uint64{{0, 3 * alignment}, {alignment + 1, 4*alignment - 1}, {1, 0}} {
		s.Change(func(table *Table) {
			if _, _, err := table.Remove(span[0], span[1]); !errors.Is(err, unix.EINVAL) {
				t.Errorf("removing %#x gave %v", span, err)
			}
		})
		if len(s.Settle()) > 0 || s.Table().Len() != 2 {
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

func emptyFile(t testing.TB, pages int) int {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	if err != nil || unix.Ftruncate(fd, int64(pages)*alignment) != nil {
		t.Fatal("no file", err)
	}
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func TestTableAgreesWithAListOfPages(t *testing.T) {
	const pages = 200
	random, fd, stored := rand.New(rand.NewPCG(1, 2)), emptyFile(t, 2*pages), 0
	files := &Files{Keep: func(uint64, int) error { stored++; return nil }, Drop: func(uint64) { stored-- }}
	for i := range 2 * pages {
		_, err := unix.Pwrite(fd, []byte{byte(i%255 + 1)}, int64(i)*alignment)
		must(t, err)
	}
	matches := func(table *Table, want [pages]byte) bool {
		for page, mark := range want {
			got := []byte{0}
			if table.Read(got, uint64(page)*alignment); got[0] != mark {
				return false
			}
		}
		return true
	}
	s := NewSpace(nil)
	var marks [pages]byte // of each page's place in the file, or zero
	for step := range uint64(3000) {
		oldTable, oldMarks := s.Table(), marks
		first, count, offset := random.Uint64N(pages-8), 1+random.Uint64N(8), random.Uint64N(pages)
		s.Change(func(table *Table) {
			if random.IntN(3) == 0 {
				_, _, err := table.Remove(first*alignment, (first+count)*alignment-1)
				must(t, err)
				clear(marks[first : first+count])
				return
			}
			r, err := files.Open(Mapping{Address: first * alignment, Size: count * alignment, FD: fd, Offset: offset * alignment, Readable: true}, step)
			must(t, err)
			if table.Insert(r) != nil {
				r.Close()
				return
			}
			for i := range count {
				marks[first+i] = byte((offset+i)%255 + 1)
			}
		})
		if !matches(s.Table(), marks) || !matches(oldTable, oldMarks) {
			t.Fatalf("step %d: the new table is wrong, or the old one has changed", step)
		}
		for _, r := range s.Settle() {
			r.Close()
		}
		if want := min(s.Table().Len(), 1); stored != want {
			t.Fatalf("step %d: %d files are kept, want %d", step, stored, want)
		}
	}
}

func BenchmarkMapAndUnmap(b *testing.B) {
	for _, present := range []uint64{16, 65534} {
		b.Run(strconv.FormatUint(present, 10), func(b *testing.B) {
			s, files, fd := NewSpace(nil), new(Files), emptyFile(b, 1)
			defer files.Close()
			insert := func(page uint64) {
				r, _ := files.Open(Mapping{Address: page * alignment, Size: alignment, FD: fd}, 1)
				s.Change(func(t *Table) { _ = t.Insert(r) })
				s.Settle()
			}
			for i := range present {
				insert(2 * i)
			}
			for b.Loop() {
				page := 2*rand.Uint64N(present) + 1
				insert(page)
				s.Change(func(t *Table) { _, _, _ = t.Remove(page*alignment, (page+1)*alignment-1) })
				s.Settle()[0].TryClose()
			}
		})
	}
}
