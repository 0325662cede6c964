package handover

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// listen returns a store, and a function that lists the messages that its manager has had.
func listen(t *testing.T, limit int) (*service, func() []string) {
	t.Helper()
	address := filepath.Join(t.TempDir(), "n")
	manager, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(manager) })
	if err := unix.Bind(manager, &unix.SockaddrUnix{Name: address}); err != nil {
		t.Fatal(err)
	}
	s, err := dial(address, limit)
	if err != nil {
		t.Fatal(err)
	}
	return s, func() (messages []string) {
		for buffer := make([]byte, 256); ; {
			n, _, err := Receive(manager, buffer, unix.MSG_DONTWAIT)
			if err != nil {
				return messages
			}
			messages = append(messages, strings.ReplaceAll(string(buffer[:n]), "\n", " "))
		}
	}
}

func fileOfSize(t *testing.T, size int64) int {
	t.Helper()
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(fd) })
	if err := unix.Ftruncate(fd, size); err != nil {
		t.Fatal(err)
	}
	return fd
}

func TestReplacementIsStoredBeforeTheOldOneGoes(t *testing.T) {
	s, messages := listen(t, 8)
	for range 2 {
		if err := s.Put("a", fileOfSize(t, 1)); err != nil {
			t.Fatal(err)
		}
	}
	want := []string{"FDSTORE=1 FDPOLL=0 FDNAME=0", "FDSTORE=1 FDPOLL=0 FDNAME=1", "FDSTOREREMOVE=1 FDNAME=0"}
	if got := messages(); !slices.Equal(got, want) {
		t.Errorf("sent %q, want %q", got, want)
	}
}

func TestFullStoreRefuses(t *testing.T) {
	s, _ := listen(t, 1)
	fd := fileOfSize(t, 1)
	if err := s.Put("a", fd); err != nil {
		t.Fatal(err)
	}
	if s.Put("b", fd) == nil {
		t.Error("stored more than the manager would keep")
	}
	s.Remove("a")
	if err := s.Put("b", fd); err != nil {
		t.Error(err)
	}
}

func TestRemovalReachesAManagerThatWasStalled(t *testing.T) {
	s, messages := listen(t, 8)
	if err := s.Put("a", fileOfSize(t, 1)); err != nil {
		t.Fatal(err)
	}
	if err := unix.SetNonblock(s.socket, true); err != nil { // so that the test need not sit out the timeout
		t.Fatal(err)
	}
	for s.send("STATUS=filling the queue") == nil {
		continue
	}
	if s.Put("b", fileOfSize(t, 1)) == nil {
		t.Error("a descriptor that the manager never got counts as stored")
	}
	s.Remove("a")
	for deadline := time.Now().Add(20 * time.Second); !slices.Contains(messages(), "FDSTOREREMOVE=1 FDNAME=0"); {
		if time.Now().After(deadline) {
			t.Fatal("the manager still keeps the descriptor")
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func TestSuccessorKeepsTheNewerOfTwoAndDropsStrangers(t *testing.T) {
	s, messages := listen(t, 8)
	envelopes := map[string]int{}
	for slot, serial := range map[string]uint64{"0": 7, "1": 9} {
		envelope, err := seal(label{name: "a", serial: serial}, fileOfSize(t, int64(serial)))
		if err != nil {
			t.Fatal(err)
		}
		envelopes[slot] = envelope
	}
	envelopes["other"], _ = duplicate(fileOfSize(t, 1))

	if err := s.inherit(envelopes); err == nil || !strings.Contains(err.Error(), `"other"`) {
		t.Errorf("got %v, want a complaint about the stranger", err)
	}
	fd, _ := s.Take("a")
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Size != 9 {
		t.Errorf("took the file of %d bytes (%v), want that of 9", stat.Size, err)
	}
	got := messages()
	slices.Sort(got)
	if want := []string{"FDSTOREREMOVE=1 FDNAME=0", "FDSTOREREMOVE=1 FDNAME=other"}; !slices.Equal(got, want) {
		t.Errorf("sent %q, want %q", got, want)
	}
}
