package nvme

// The reservation commands (NVMe 1.4, Reservations). Bits 2:0 of CDW10 are the action.
const (
	OpReservationRegister uint8 = 0x0d
	OpReservationReport   uint8 = 0x0e
	OpReservationAcquire  uint8 = 0x11
	OpReservationRelease  uint8 = 0x15
)

// ONCSReservations is a bit of IdentifyController.ONCS (NVMe 1.4, 5.15.2.2).
const ONCSReservations uint16 = 1 << 5

// ReservationKeys is the data of Register and Acquire. Release has only Current.
type ReservationKeys struct {
	Current uint64
	Other   uint64 // the new key, or the one to preempt
}

// ReservationStatus starts the extended data of Reservation Report. A Registrant for each host follows.
type ReservationStatus struct {
	Generation  uint32
	Type        uint8 // zero if there is no reservation
	Registrants uint16
	_           [2]byte
	Persistent  uint8
	_           [54]byte
}

// Registrant is a Registered Controller Extended data structure.
type Registrant struct {
	CNTLID uint16
	Holds  uint8 // in bit 0
	_      [5]byte
	Key    uint64
	HostID [16]byte
	_      [32]byte
}
