package supervise

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
)

// keeper is the service manager's end of the notification protocol: READY, WATCHDOG, FDSTORE and FDSTOREREMOVE.
type keeper struct {
	socket int
	folder string // only we may enter it, so only our children can write to the socket
	stored []storedFD
	room   int // for so many
	ready  bool
	// silence adds up the parent's own waits since the watchdog was fed, so
	// that a container that was frozen whole does not look hung when it thaws.
	silence time.Duration
}

// ownDescriptors is more than the parent needs for itself, and to start a child and a preflight.
const ownDescriptors = 32

type storedFD struct {
	name string
	fd   int
}

func newKeeper(parent string, descriptorLimit uint64) (*keeper, error) {
	folder, err := os.MkdirTemp(parent, ".")
	if err != nil {
		return nil, fmt.Errorf("make a folder for the notification socket: %w", err)
	}
	k := &keeper{folder: folder, room: int(min(handover.MaxDescriptors, descriptorLimit-min(descriptorLimit, ownDescriptors)))}
	if k.socket, err = unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err == nil {
		err = unix.Bind(k.socket, &unix.SockaddrUnix{Name: k.address()})
	}
	if err != nil {
		k.close()
		return nil, fmt.Errorf("open the notification socket %s: %w", k.address(), err)
	}
	return k, nil
}

func (k *keeper) address() string { return filepath.Join(k.folder, "notify") }

func (k *keeper) close() {
	k.remove(func(storedFD) bool { return true })
	_ = unix.Close(k.socket)
	_ = os.RemoveAll(k.folder)
}

// receive handles every message that is waiting.
func (k *keeper) receive() {
	message := make([]byte, 4096)
	for {
		n, fds, err := handover.Receive(k.socket, message, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return
		}
		k.handle(string(message[:n]), fds)
	}
}

func (k *keeper) handle(message string, fds []int) {
	fields := map[string]string{}
	for line := range strings.SplitSeq(message, "\n") {
		key, value, _ := strings.Cut(line, "=")
		fields[key] = value
	}
	name := fields["FDNAME"]
	k.ready = k.ready || fields["READY"] == "1"
	if fields["READY"] == "1" || fields["WATCHDOG"] == "1" {
		k.silence = 0
	}
	if fields["FDSTOREREMOVE"] == "1" {
		k.remove(func(s storedFD) bool { return s.name == name })
	}
	for _, fd := range fds {
		if fields["FDSTORE"] == "1" && len(k.stored) < k.room {
			k.stored = append(k.stored, storedFD{name: name, fd: fd})
		} else {
			_ = unix.Close(fd)
		}
	}
}

func (k *keeper) remove(matches func(storedFD) bool) {
	k.stored = slices.DeleteFunc(k.stored, func(s storedFD) bool {
		if !matches(s) {
			return false
		}
		_ = unix.Close(s.fd)
		return true
	})
}

// inheritance returns the environment and the descriptors of the next child.
func (k *keeper) inheritance() (environment []string, files []uintptr) {
	// In any other order, Go moves descriptors out of each other's way first, which can take twice as many.
	slices.SortFunc(k.stored, func(a, b storedFD) int { return a.fd - b.fd })
	files = []uintptr{0, 1, 2}
	names := make([]string, len(k.stored))
	for i, s := range k.stored {
		names[i] = s.name
		files = append(files, uintptr(s.fd))
	}
	ours := map[string]string{
		"NOTIFY_SOCKET":             k.address(),
		"FDSTORE":                   strconv.Itoa(k.room),
		"WATCHDOG_USEC":             strconv.FormatInt((watchdogTicks * tick).Microseconds(), 10),
		"LISTEN_FDS":                strconv.Itoa(len(names)),
		"LISTEN_FDNAMES":            strings.Join(names, ":"),
		handover.SupervisorVariable: strconv.Itoa(os.Getpid()),
	}
	environment = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		key, _, _ := strings.Cut(entry, "=")
		return ours[key] != "" || key == "WATCHDOG_PID" || strings.HasPrefix(key, "LISTEN_")
	})
	for key, value := range ours {
		environment = append(environment, key+"="+value)
	}
	return environment, files
}
