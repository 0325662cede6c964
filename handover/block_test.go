package handover

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const testMagic = "testtest"

// succeed opens a block as the successor of one that may be nil.
func succeed(t testing.TB, old *Block, layout ...Section) (b *Block, err error) {
	fd, saved := -1, []Section(nil)
	if old != nil {
		fd = old.FD
		if saved, err = ReadSections(fd, testMagic); err != nil {
			return nil, err
		}
	}
	if b, err = OpenBlock(testMagic, layout, fd, saved); err == nil {
		t.Cleanup(b.Close)
	}
	return b, err
}

func mustSucceed(t testing.TB, old *Block, layout ...Section) *Block {
	t.Helper()
	b, err := succeed(t, old, layout...)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func expectBytes(t *testing.T, b *Block, tag string, want ...byte) {
	t.Helper()
	if got := Records[byte](b, tag); !slices.Equal(got, want) {
		t.Fatalf("section %s holds %v, want %v", tag, got, want)
	}
}

func array(tag string, version uint32, recordBytes, records int) Section {
	return Section{Tag: tag, Version: version, RecordBytes: recordBytes, Records: records}
}

func optional(s Section) Section {
	s.Optional = true
	return s
}

func TestTableFormat(t *testing.T) {
	b := mustSucceed(t, nil, array("a", 3, 4, 5), optional(array("b", 1, 4096, 1)))
	want := testMagic + "\x02\x00\x00\x00" + "\x02\x00\x00\x00" +
		"a" + strings.Repeat("\x00", 15) + "\x03\x00\x00\x00\x00\x00\x00\x00" + "\x04\x00\x00\x00\x05\x00\x00\x00" + "\x00\x10\x00\x00\x00\x00\x00\x00" +
		"b" + strings.Repeat("\x00", 15) + "\x01\x00\x00\x00\x01\x00\x00\x00" + "\x00\x10\x00\x00\x01\x00\x00\x00" + "\x00\x20\x00\x00\x00\x00\x00\x00"
	if got := string(b.memory[:len(want)]); got != want {
		t.Fatalf("the table is %q, want %q", got, want)
	}
}

func TestEqualLayoutIsAdoptedInPlace(t *testing.T) {
	old := mustSucceed(t, nil, array("a", 1, 1, 2))
	next := mustSucceed(t, old, array("a", 1, 1, 1))
	Records[byte](next, "a")[1] = 7
	expectBytes(t, old, "a", 0, 7)
	if !old.IsNew || next.IsNew {
		t.Fatalf("IsNew is %t and then %t", old.IsNew, next.IsNew)
	}
}

func TestWhatARollbackSkipsComesBackAsZeroes(t *testing.T) {
	older := []Section{array("a", 1, 2, 2), optional(array("c", 1, 1, 1))}
	newer := []Section{optional(array("b", 1, 1, 1)), array("a", 1, 3, 3), optional(array("c", 2, 1, 1))}
	first := mustSucceed(t, nil, older...)
	copy(Records[byte](first, "a"), []byte{1, 2, 3, 4})

	upgraded := mustSucceed(t, first, newer...)
	expectBytes(t, upgraded, "a", 1, 2, 0, 3, 4, 0, 0, 0, 0)
	copy(Records[byte](upgraded, "a"), []byte{1, 2, 9, 3, 4, 9, 5, 6, 9})
	Records[byte](upgraded, "b")[0], Records[byte](upgraded, "c")[0] = 9, 9
	expectBytes(t, first, "a", 1, 2, 3, 4)

	rolledBack := mustSucceed(t, upgraded, older...)
	expectBytes(t, rolledBack, "a", 1, 2, 3, 4, 5, 6)
	expectBytes(t, rolledBack, "c", 0)

	again := mustSucceed(t, rolledBack, newer...)
	expectBytes(t, again, "a", 1, 2, 0, 3, 4, 0, 5, 6, 0)
	expectBytes(t, again, "b", 0)
	expectBytes(t, again, "c", 0)
}

func TestEarlierVersionIsConverted(t *testing.T) {
	old := mustSucceed(t, nil, array("a", 1, 2, 1))
	copy(Records[byte](old, "a"), []byte{1, 2})
	next := array("a", 2, 3, 1)
	next.Convert = func(to, from []byte, saved Section) error {
		copy(to, []byte{from[1], from[0], byte(saved.Version)})
		return nil
	}
	expectBytes(t, mustSucceed(t, old, next), "a", 2, 1, 1)

	next.Convert = func(_, _ []byte, _ Section) error { return unix.EDOM }
	if _, err := succeed(t, old, next); !errors.Is(err, unix.EDOM) {
		t.Fatalf("got %v from a converter that fails", err)
	}
}

func TestRequiredSectionThatCannotBeReadIsRefused(t *testing.T) {
	old := mustSucceed(t, nil, array("a", 2, 1, 1))
	for want, s := range map[string]Section{
		`needs section "a"`:                           array("b", 2, 1, 1),
		`"a" has version 2, and this program knows 1`: array("a", 1, 1, 1),
		`"a" has version 2, and this program knows 3`: array("a", 3, 1, 1),
	} {
		if _, err := succeed(t, old, s); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestCopyKeepsFilesSparseAndLosesNoRecord(t *testing.T) {
	const records = 1 << 14
	old := mustSucceed(t, nil, array("a", 1, 1024, records))
	Records[[1024]byte](old, "a")[records-1][5] = 7
	next := mustSucceed(t, old, array("b", 1, 1, 1), array("a", 1, 1024, 1))
	if Records[[1024]byte](next, "a")[records-1][5] != 7 {
		t.Error("the last record is lost")
	}
	for _, b := range []*Block{old, next} {
		var stat unix.Stat_t
		if err := unix.Fstat(b.FD, &stat); err != nil || stat.Blocks*512 > stat.Size/2 {
			t.Errorf("%d of %d bytes take memory (%v)", stat.Blocks*512, stat.Size, err)
		}
	}
	small := mustSucceed(t, nil, array("a", 1, 1024, 2))
	if CopySection(small.FD, small.Sections[0], old.FD, old.Sections[0]) == nil {
		t.Error("a record that is in use was dropped")
	}
}

func FuzzBlockTable(f *testing.F) {
	converted := array("b", 2, 8, 1)
	converted.Convert = func(to, from []byte, _ Section) error {
		copy(to, from)
		return nil
	}
	layout := []Section{array("a", 1, 16, 4), converted}
	seed := mustSucceed(f, nil, array("a", 1, 8, 5), array("b", 1, 4, 1), optional(array("c", 1, 4096, 1))).memory[:16+3*40]
	f.Add(slices.Clone(seed))
	for at := 8; at < len(seed); at += 4 {
		f.Add(slices.Concat(seed[:at], []byte{255, 255, 255, 255}, seed[at+4:]))
	}
	f.Fuzz(func(t *testing.T, table []byte) {
		fd, err := NewFile(table, 4*pageBytes)
		if err != nil {
			t.Fatal(err)
		}
		defer unix.Close(fd)
		b, err := succeed(t, &Block{FD: fd}, layout...)
		if err != nil {
			return
		}
		for _, s := range layout {
			memory := Records[byte](b, s.Tag)
			if len(memory) < s.bytes() {
				t.Fatalf("section %s has only %d bytes", s.Tag, len(memory))
			}
			clear(memory)
		}
		if mustSucceed(t, b, layout...).IsNew {
			t.Fatal("an adopted block had to be converted again")
		}
	})
}
