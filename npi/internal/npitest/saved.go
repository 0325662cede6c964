package npitest

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"reflect"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/commit"
)

// PinLayout compares the offset and size of each of T's fields with testdata/layout/NAME.VERSION.txt.
func PinLayout[T any](t *testing.T, name string, version uint32) {
	t.Helper()
	path := fmt.Sprintf("testdata/layout/%s.%d.txt", name, version)
	got := describe(reflect.TypeFor[T](), 0, name)
	if want, _ := os.ReadFile(path); got != string(want) {
		t.Errorf("%s differs. Fields may be added at the end; any other change needs a new version. The layout is now:\n%s", path, got)
	}
}

// describe lists a type and its fields, with the first element for an array.
func describe(kind reflect.Type, offset uintptr, name string) string {
	line := fmt.Sprintf("%#06x %5d %s\n", offset, kind.Size(), name)
	switch {
	case kind.PkgPath() == "sync/atomic", kind == reflect.TypeFor[commit.Counter]():
	case kind.Kind() == reflect.Array && kind.Elem().Size() > 1:
		line += describe(kind.Elem(), offset, name+"[0]")
	case kind.Kind() == reflect.Struct:
		for field := range kind.Fields() {
			if field.Name != "_" {
				line += describe(field.Type, offset+field.Offset, name+"."+field.Name)
			}
		}
	}
	return line
}

// ReleasedBlock returns testdata/format1.gz, a state block that release ebb7979 wrote.
func ReleasedBlock(t *testing.T) []byte {
	t.Helper()
	packed, err := os.ReadFile("testdata/format1.gz")
	must(t, err)
	reader, err := gzip.NewReader(bytes.NewReader(packed))
	must(t, err)
	block, err := io.ReadAll(reader)
	must(t, err)
	return block
}

// Leave returns the store that a successor finds if its predecessor last stored contents under name.
func Leave(t *testing.T, store *handover.Memory, name string, contents []byte) *handover.Memory {
	t.Helper()
	fd, err := handover.NewFile(contents, len(contents))
	must(t, err)
	defer unix.Close(fd)
	must(t, store.Put(name, fd))
	next, err := store.Successor()
	must(t, err)
	return next
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
