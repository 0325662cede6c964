package handover

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// MaxDescriptors is as many as LISTEN_FDNAMES is sure to have room for.
	MaxDescriptors = 24576
	// firstInherited is the first descriptor that LISTEN_FDS counts.
	firstInherited = 3
	// SupervisorVariable holds the parent's process id, in place of LISTEN_PID:
	// a parent in Go cannot know its child's id before it sets the environment.
	SupervisorVariable = "NPID_SUPERVISOR_PID"

	slotBase    = 36
	sendTimeout = 2 * time.Second
	retryDelay  = 250 * time.Millisecond
)

// FromEnvironment returns the store of the service manager that started this
// process, with what it handed back, or None if it has none. Call it once.
//
// An error comes with a usable store: it names descriptors that were dropped.
func FromEnvironment() (Store, error) {
	address := os.Getenv("NOTIFY_SOCKET")
	limit, _ := strconv.Atoi(cmp.Or(os.Getenv("FDSTORE"), os.Getenv("NPID_FDSTORE"))) // systemd sets the first from version 254 on.
	if address == "" || limit <= 0 {
		return None, nil
	}
	s, err := dial(address, limit)
	if err != nil {
		return None, err
	}
	err = s.inherit(listenFDs())
	var files unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &files) == nil {
		s.room = max(roomUnder(files.Cur, s.limit), len(s.occupied))
	}
	return s, err
}

// roomUnder is how many names may be stored. A successor must open them all at once, beside its
// own for each device and target, and the manager needs a free slot for any of them to be replaced.
func roomUnder(openFiles uint64, slots int) int {
	return min(int(min(openFiles, 2*MaxDescriptors))/2, slots-1)
}

// listenFDs returns the descriptors that were passed to this process, by name.
func listenFDs() map[string]int {
	ours := os.Getenv("LISTEN_PID") == strconv.Itoa(os.Getpid()) ||
		os.Getenv(SupervisorVariable) == strconv.Itoa(os.Getppid())
	count, _ := strconv.Atoi(os.Getenv("LISTEN_FDS"))
	names := strings.Split(os.Getenv("LISTEN_FDNAMES"), ":")
	for _, variable := range []string{"LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"} {
		_ = os.Unsetenv(variable)
	}
	if !ours || count != len(names) {
		return nil
	}
	fds := make(map[string]int, count)
	for i, name := range names {
		fds[name] = firstInherited + i
	}
	return fds
}

// service is a store kept by a service manager. The manager knows each
// envelope by a slot number, written in base 36.
type service struct {
	inheritance
	socket  int
	address *unix.SockaddrUnix
	limit   int // of slots
	room    int // for names

	slotsMu  sync.Mutex
	slots    map[string]int // by name
	occupied map[int]bool
	nextSlot int
	serial   uint64
}

func dial(address string, limit int) (*service, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the descriptor store: %w", err)
	}
	timeout := unix.NsecToTimeval(int64(sendTimeout))
	if err := unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &timeout); err != nil {
		_ = unix.Close(socket)
		return nil, fmt.Errorf("open the descriptor store: %w", err)
	}
	return &service{
		inheritance: inheritance{fds: map[string]int{}},
		socket:      socket,
		address:     &unix.SockaddrUnix{Name: address},
		limit:       min(limit, MaxDescriptors),
		room:        min(limit, MaxDescriptors),
		slots:       map[string]int{},
		occupied:    map[int]bool{},
	}, nil
}

// inherit opens and closes each of the envelopes.
func (s *service) inherit(envelopes map[string]int) error {
	s.slotsMu.Lock()
	defer s.slotsMu.Unlock()
	var problems []error
	serials := map[string]uint64{}
	for slotName, envelope := range envelopes {
		l, fd, err := unseal(envelope)
		_ = unix.Close(envelope)
		if err != nil {
			problems = append(problems, fmt.Errorf("stored descriptor %q: %w", slotName, err))
			_ = s.send("FDSTOREREMOVE=1\nFDNAME=" + slotName)
			continue
		}
		number, _ := strconv.ParseInt(slotName, slotBase, 32)
		slot := int(number)
		s.occupied[slot] = true
		s.serial = max(s.serial, l.serial)
		if l.serial < serials[l.name] { // The predecessor died while replacing it.
			_ = unix.Close(fd)
			s.vacate(slot)
			continue
		}
		s.removeLocked(l.name)
		s.fds[l.name], s.slots[l.name], serials[l.name] = fd, slot, l.serial
	}
	return errors.Join(problems...)
}

func (s *service) Put(name string, fd int) error {
	s.slotsMu.Lock()
	defer s.slotsMu.Unlock()
	if _, replaces := s.slots[name]; len(s.occupied) >= s.limit || !replaces && len(s.slots) >= s.room {
		return fmt.Errorf("store descriptor %s: the store is full, with %d, and a restart could hand no more over; "+
			"raise ulimit -n, or LimitNOFILE and FileDescriptorStoreMax", name, len(s.occupied))
	}
	s.serial++
	envelope, err := seal(label{name: name, serial: s.serial}, fd)
	if err != nil {
		return fmt.Errorf("store descriptor %s: %w", name, err)
	}
	defer unix.Close(envelope)
	for s.occupied[s.nextSlot] {
		s.nextSlot = (s.nextSlot + 1) % s.limit
	}
	if err := s.send("FDSTORE=1\nFDPOLL=0\nFDNAME="+slotName(s.nextSlot), envelope); err != nil {
		return fmt.Errorf("store descriptor %s: %w", name, err)
	}
	s.removeLocked(name) // only now, so that a successor finds one or the other
	s.slots[name], s.occupied[s.nextSlot] = s.nextSlot, true
	return nil
}

func (s *service) Remove(name string) {
	s.slotsMu.Lock()
	defer s.slotsMu.Unlock()
	s.removeLocked(name)
}

func (s *service) removeLocked(name string) {
	s.discard(name)
	if slot, ok := s.slots[name]; ok {
		delete(s.slots, name)
		s.vacate(slot)
	}
}

// vacate frees a slot. A stalled manager is told later, or it would keep a host's memory.
// Until then the slot stays out of use, and a successor drops its contents as unclaimed or outdated.
func (s *service) vacate(slot int) {
	switch err := s.send("FDSTOREREMOVE=1\nFDNAME=" + slotName(slot)); {
	case err == nil:
		delete(s.occupied, slot)
	case errors.Is(err, unix.EAGAIN):
		time.AfterFunc(retryDelay, func() {
			s.slotsMu.Lock()
			defer s.slotsMu.Unlock()
			s.vacate(slot)
		})
	}
}

func slotName(slot int) string { return strconv.FormatInt(int64(slot), slotBase) }

// send needs no reply: a manager reads a dead process's messages before it starts the next.
func (s *service) send(message string, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	for {
		err := unix.Sendmsg(s.socket, []byte(message), rights, s.address, unix.MSG_NOSIGNAL)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
