package npi

import (
	"sync/atomic"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/nvme"
)

// The types in this file are the saved format, which other releases read. testdata/layout pins each field.

// deviceRecord has the numbers that a device is made with.
type deviceRecord struct {
	maxQueues uint32
}

type registers struct {
	cc, csts      uint32
	interruptMask uint32
	aqa           uint32
	asq, acq      uint64

	running   uint32 // the queue records and shadow are valid
	resetting uint32 // a reset has been asked for, and is not finished
	shadow    shadowPages

	resets, failures uint64
	_                [8]byte

	formerShadow shadowPages // those from before the last reset, which the host may still be using
}

// configBytes is the start of the PCI configuration space. The rest is all zero.
type configBytes [256]byte

// shadowPages are the two pages of shadow doorbells (NVMe 1.4, 5.7).
type shadowPages struct {
	eventIndexes uint64
	tagged       uint64 // the address of the doorbells plus one, or zero
}

func (s shadowPages) inUse() bool    { return s.tagged != 0 }
func (s shadowPages) values() uint64 { return s.tagged - 1 }

// of returns the pages that apply to a queue. The specification includes the admin queue, but hosts do not use them for it.
func (s shadowPages) of(id uint16) shadowPages {
	if id == 0 {
		return shadowPages{}
	}
	return s
}

func (s *shadowPages) set(to shadowPages) {
	s.eventIndexes = to.eventIndexes
	commit.Store64(&s.tagged, to.tagged)
}

// paddedDoorbell has a cache line to itself, since each queue may have its own poller.
type paddedDoorbell struct {
	atomic.Uint32
	_ [60]byte
}

type mappingRecord struct {
	serial        uint64 // names the stored descriptor, which other records may share; zero if the record is free
	address, size uint64
	offset        uint64
	access        uint64
	_             uint64 // Format 1 wrote the file's inode here.
}

// Bits of mappingRecord.access.
const (
	accessRead uint64 = 1 << iota
	accessWrite
	accessShared // there is a file behind it
)

// queueRecord is what both kinds of queue have.
type queueRecord struct {
	live    uint32
	size    uint32 // entries
	address uint64
	// changedBy is the generation of the admin command that last created or
	// deleted the queue. It lets that command succeed again if it is replayed.
	changedBy uint64
}

type sqRecord struct {
	queueRecord
	fetched uint64 // commands since its creation, and so the next one's sequence number
	cqID    uint32
	_       [28]byte
}

type cqRecord struct {
	queueRecord
	posted     uint64 // completions since its creation, which gives the tail and the phase
	shadow     shadowPages
	vector     uint32
	interrupts uint32 // are enabled
	slotsUsed  uint32 // the slots from here on are not initialized
	_          [4]byte
}

// What has become of the command in a slot.
const (
	slotFree    uint32 = iota
	slotFetched        // It counts as fetched only once sqRecord.fetched is above its sequence number.
	slotDone           // It has its status and result.
	slotPosting        // Its completion may have reached the host.
)

// slot records one command in flight. A record of its section is an array of slots, so even an added field needs a new version.
type slot struct {
	state    uint32
	sqID     uint16
	status   nvme.Status
	sequence uint64 // the submission queue's count of commands before this one
	result   uint64
	position uint64 // the completion queue's count of completions before this one
	command  nvme.Command
}
