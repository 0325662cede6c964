// Package reservation is the rules of NVMe reservations (NVMe 1.4, Reservations): the fields of the commands, and
// what a target does with them. It does no I/O.
package reservation

import (
	"slices"

	"github.com/npid-project/npid/nvme"
)

// The types of reservation. RESCAP has the bit of each that a namespace supports.
const (
	WriteExclusive = 1 + iota
	ExclusiveAccess
	WriteExclusiveRegistrantsOnly
	ExclusiveAccessRegistrantsOnly
	WriteExclusiveAllRegistrants
	ExclusiveAccessAllRegistrants
)

// The actions of each command, in CDW10.
const (
	Register   = 0
	Unregister = 1
	Replace    = 2

	Acquire         = 0
	Preempt         = 1
	PreemptAndAbort = 2

	Release = 0
	Clear   = 1
)

// Other fields of the commands.
const (
	ActionMask = 7
	IgnoreKey  = 1 << 3
	TypeShift  = 8
	Persist    = 3 << 30 // of Register: keep the state through a loss of power
	Extended   = 1       // in CDW11 of Report: host identifiers have 128 bits

	// CanPersist is a bit of RESCAP.
	CanPersist = 1 << 0
	// Capabilities is the RESCAP of a State: every type, and Ignore Existing Key as NVMe 1.3 defines it.
	Capabilities = 0xfe
	// EntryBytes is the size of a report's header, and of each registrant.
	EntryBytes = 64
	// MaxRegistrants is how many fit in a report of one page.
	MaxRegistrants = nvme.PageBytes/EntryBytes - 1
)

const (
	conflict     = nvme.ReservationConflict | nvme.DoNotRetry
	invalidField = nvme.InvalidField | nvme.DoNotRetry
)

// State is one namespace's registrants and reservation. It is a value: a command returns the next one.
type State struct {
	Generation  uint32
	Type        uint8
	Registrants []nvme.Registrant
}

// ParseReport reads the data of an extended Reservation Report, as far as it goes.
func ParseReport(data []byte) (State, error) {
	var header nvme.ReservationStatus
	if err := nvme.Unmarshal(data, &header); err != nil {
		return State{}, err
	}
	s := State{header.Generation, header.Type, make([]nvme.Registrant, min(int(header.Registrants), len(data)/EntryBytes-1))}
	return s, nvme.Unmarshal(data[EntryBytes:], s.Registrants)
}

// Report is the data of an extended Reservation Report.
func (s State) Report() []byte {
	header := nvme.ReservationStatus{Generation: s.Generation, Type: s.Type, Registrants: uint16(len(s.Registrants))}
	return append(nvme.Marshal(&header), nvme.Marshal(s.Registrants)...)
}

// Find returns a host's registration, or nil.
func (s State) Find(host [16]byte) *nvme.Registrant {
	for i := range s.Registrants {
		if s.Registrants[i].HostID == host {
			return &s.Registrants[i]
		}
	}
	return nil
}

// Holder returns the first registrant that holds the reservation, or nil.
func (s State) Holder() *nvme.Registrant {
	if at := slices.IndexFunc(s.Registrants, func(r nvme.Registrant) bool { return r.Holds&1 != 0 }); at >= 0 {
		return &s.Registrants[at]
	}
	return nil
}

// AllHold reports whether the reservation is one that every registrant holds.
func (s State) AllHold() bool { return s.Type >= WriteExclusiveAllRegistrants }

// Allows reports whether a host may read, or else write, deallocate and flush.
func (s State) Allows(host [16]byte, reads bool) bool {
	if writeExclusive := s.Type%2 == 1; s.Type == 0 || reads && writeExclusive {
		return true
	}
	r := s.Find(host)
	return r != nil && (r.Holds != 0 || s.Type >= WriteExclusiveRegistrantsOnly)
}

// Execute runs a Register, Acquire or Release. If that fails, it returns s.
func (s State) Execute(host [16]byte, command *nvme.Command, keys nvme.ReservationKeys) (State, nvme.Status) {
	next := State{s.Generation, s.Type, slices.Clone(s.Registrants)}
	action, kind := command.CDW10&ActionMask, uint8(command.CDW10>>TypeShift)
	var status nvme.Status
	switch own := next.Find(host); {
	case command.Opcode == nvme.OpReservationRegister:
		status = next.register(host, command.CDW10, keys)
	case command.CDW10&IgnoreKey != 0:
		status = invalidField
	case own == nil || own.Key != keys.Current:
		status = conflict
	case command.Opcode == nvme.OpReservationRelease:
		status = next.release(own, action, kind)
	case kind < WriteExclusive || kind > ExclusiveAccessAllRegistrants || action > PreemptAndAbort:
		status = invalidField
	case action != Acquire:
		status = next.preempt(own, kind, keys.Other)
	case next.Type == 0:
		next.Type, own.Holds = kind, 1
	case own.Holds == 0 || next.Type != kind:
		status = conflict
	}
	if status != nvme.Success {
		return s, status
	}
	next.settleHolders()
	return next, status
}

func (s *State) settleHolders() {
	for i := range s.Registrants {
		if s.AllHold() {
			s.Registrants[i].Holds = 1
		} else if s.Type == 0 {
			s.Registrants[i].Holds = 0
		}
	}
	if s.Holder() == nil {
		s.Type = 0
	}
}

func (s *State) register(host [16]byte, cdw10 uint32, keys nvme.ReservationKeys) nvme.Status {
	switch own, action := s.Find(host), cdw10&ActionMask; {
	case action > Replace || cdw10&Persist == Persist:
		return invalidField
	case action == Register && own == nil:
		if len(s.Registrants) == MaxRegistrants {
			return nvme.InternalError | nvme.DoNotRetry
		}
		s.Registrants = append(s.Registrants, nvme.Registrant{CNTLID: nvme.AnyController, Key: keys.Other, HostID: host})
	case action == Register:
		if own.Key != keys.Other {
			return conflict
		}
	case own == nil || own.Key != keys.Current && cdw10&IgnoreKey == 0:
		return conflict
	case action == Replace:
		own.Key = keys.Other
	default:
		s.Registrants = slices.DeleteFunc(s.Registrants, func(r nvme.Registrant) bool { return r.HostID == host })
	}
	s.Generation++
	return nvme.Success
}

func (s *State) release(own *nvme.Registrant, action uint32, kind uint8) nvme.Status {
	switch {
	case action == Clear:
		*s = State{Generation: s.Generation + 1}
	case action != Release || own.Holds != 0 && kind != s.Type:
		return invalidField
	case own.Holds != 0:
		s.Type = 0
	}
	return nvme.Success
}

func (s *State) preempt(own *nvme.Registrant, kind uint8, victim uint64) nvme.Status {
	everyone, host := s.AllHold() && victim == 0, own.HostID
	takesReservation := everyone || s.Type != 0 && !s.AllHold() && s.Holder().Key == victim
	switch {
	case takesReservation:
		s.Type, own.Holds = kind, 1
	case victim == 0 && s.Type != 0:
		return invalidField
	case !slices.ContainsFunc(s.Registrants, func(r nvme.Registrant) bool { return r.Key == victim }):
		return conflict
	}
	s.Registrants = slices.DeleteFunc(s.Registrants, func(r nvme.Registrant) bool {
		return (everyone || r.Key == victim) && (r.HostID != host || !takesReservation)
	})
	s.Generation++
	return nvme.Success
}
