package npi

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

const (
	blockVersion = 1 // changes with the layout of block, and with the meaning of any field
	blockBytes   = 2 << 20

	// maxInFlight bounds the commands of one completion queue that are fetched and not posted.
	maxInFlight = 256
)

var blockMagic = [8]byte{'n', 'p', 'i', 'd', 'f', 'u', 'n', 'c'}

// block is all that a successor needs to know of a function. It lies in a
// sparse file in memory, so only the pages in use cost anything.
//
// The process may die between any two stores, so each change has one store that
// makes it count, and that one comes last. Plain stores do for that: the
// compiler keeps their order, and the kernel lets none go missing.
type block struct {
	blockHeader
	registers registers
	config    configBytes // the bits that the host can write
	_         [3712]byte

	link      [LinkStateBytes]byte
	mappings  [MaxMappings]mappingRecord
	doorbells [doorbellCount]paddedDoorbell
	sqs       [queueIDs]sqRecord
	cqs       [queueIDs]cqRecord
	slots     [queueIDs][maxInFlight]slot // by completion queue

	controller nvmf.ControllerState // last, since it has a version of its own
}

const _ = blockBytes - unsafe.Sizeof(block{}) // It must fit.

type blockHeader struct {
	magic      [8]byte
	version    uint32
	maxQueues  uint32
	lastSerial uint64 // of a mapping
	_          [24]byte
}

type registers struct {
	cc, csts      uint32
	interruptMask uint32
	aqa           uint32
	asq, acq      uint64

	running   uint32 // the queues' records and shadow count
	resetting uint32 // a reset has been asked for, and is not finished
	shadow    shadowPages

	resets, failures uint64
	_                [8]byte
}

// shadowPages are the two pages of Doorbell Buffer Config.
type shadowPages struct {
	eventIndexes uint64
	tagged       uint64 // the address of the doorbells plus one, or zero
}

func (s shadowPages) inUse() bool    { return s.tagged != 0 }
func (s shadowPages) values() uint64 { return s.tagged - 1 }

// of returns the pages that apply to a queue. Hosts do not use them for the admin queue, whatever the specification says.
func (s shadowPages) of(id uint16) shadowPages {
	if id == 0 {
		return shadowPages{}
	}
	return s
}

func (s *shadowPages) set(to shadowPages) {
	s.eventIndexes = to.eventIndexes
	s.tagged = to.tagged
}

// paddedDoorbell has a cache line to itself, since each queue may have its own poller.
type paddedDoorbell struct {
	atomic.Uint32
	_ [60]byte
}

type mappingRecord struct {
	serial uint64 // names the stored descriptor; zero if the record is free
	span
}

// queueRecord is what both kinds of queue have.
type queueRecord struct {
	live    uint32
	size    uint32 // entries
	address uint64
	// changedBy is one more than the ticket of the admin command that last
	// created or deleted the queue, so that this succeeds again if it is replayed.
	changedBy uint64
}

type sqRecord struct {
	queueRecord
	fetched uint64 // commands since its creation; the next one's ticket
	cqID    uint32
	_       [28]byte
}

type cqRecord struct {
	queueRecord
	posted     uint64 // completions since its creation, which gives the tail and the phase
	shadow     shadowPages
	vector     uint32
	interrupts uint32 // are enabled
	slotsUsed  uint32 // the others mean nothing
	_          [4]byte
}

// What has become of the command in a slot.
const (
	slotFree    uint32 = iota
	slotFetched        // if its ticket is below its queue's count; otherwise it is still in the queue
	slotDone           // it has its outcome
	slotPosting        // its completion may have reached the host
)

// slot records one command in flight.
type slot struct {
	state    uint32
	sqID     uint16
	status   nvme.Status
	ticket   uint64
	result   uint64
	position uint64 // the queue's count of completions before this one
	command  nvme.Command
}

// unfinished counts the commands that a host is waiting for.
func (b *block) unfinished() (count int) {
	if b.registers.running == 0 {
		return 0
	}
	for id := range b.cqs {
		cq := &b.cqs[id]
		if cq.live == 0 {
			continue
		}
		for i := range atomic.LoadUint32(&cq.slotsUsed) {
			s := &b.slots[id][i]
			if atomic.LoadUint32(&s.state) != slotFree && (id != 0 || s.command.Opcode != nvme.AdminAsyncEvent) {
				count++
			}
		}
	}
	return count
}

// newBlock returns an empty block and its file, which the caller closes.
func newBlock(maxQueues int) (b *block, fd int, err error) {
	if fd, err = unix.MemfdCreate("npid-state", unix.MFD_CLOEXEC); err != nil {
		return nil, -1, fmt.Errorf("create the state block: %w", err)
	}
	if err = unix.Ftruncate(fd, blockBytes); err == nil {
		b, err = mapBlock(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, -1, fmt.Errorf("create the state block: %w", err)
	}
	b.blockHeader = blockHeader{magic: blockMagic, version: blockVersion, maxQueues: uint32(maxQueues)}
	return b, fd, nil
}

func mapBlock(fd int) (*block, error) {
	memory, err := unix.Mmap(fd, 0, blockBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return (*block)(unsafe.Pointer(&memory[0])), nil
}

func (b *block) release() { _ = unix.Munmap(unsafe.Slice((*byte)(unsafe.Pointer(b)), blockBytes)) }
