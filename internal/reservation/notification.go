package reservation

import "github.com/npid-project/npid/nvme"

const (
	// Log is the Reservation Notification log page.
	Log uint8 = 0x80
	// Event says that the log has an entry. Its type is I/O Command Set specific status.
	Event = nvme.AsyncEvent(Log)<<16 | 6
	// MaxNotifications is as many as an entry can say are waiting.
	MaxNotifications = 255
)

// The types of notification. Each is masked by the bit of its number.
const (
	RegistrationPreempted = 1 + iota
	ReservationReleased
	ReservationPreempted
)

// Notification is an entry of the log (NVMe 1.4, Reservation Notification). An empty log reads as zeroes.
type Notification struct {
	Count uint64
	Type  uint8
	More  uint8
	_     [2]byte
	NSID  uint32
	_     [48]byte
}

// NotificationFor returns what a host is told when another's command has turned s into next, or zero.
func (s State) NotificationFor(host [16]byte, command *nvme.Command, next State) uint8 {
	switch {
	case s.Find(host) == nil:
	case next.Find(host) == nil && command.Opcode == nvme.OpReservationRelease:
		return ReservationPreempted
	case next.Find(host) == nil:
		return RegistrationPreempted
	case s.Type != 0 && next.Type != s.Type && (next.Type != 0 || s.Type >= WriteExclusiveRegistrantsOnly):
		return ReservationReleased
	}
	return 0
}
