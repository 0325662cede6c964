package npi

import (
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

const (
	blockMagic = "npidfunc"

	// maxInFlight bounds the commands of one completion queue that are fetched
	// and not posted. It is a whole queue, so that the commands of a slow volume never
	// keep another's from being fetched. A block that was saved with more slots keeps them.
	maxInFlight = MaxQueueEntries
)

// block points into the sections of a device's state block, which is all that a successor needs to know of it.
//
// The process may die between any two stores. Each change therefore ends with
// one store, from package commit, that makes it count.
type block struct {
	file *handover.Block

	device     *deviceRecord
	registers  *registers
	config     *configBytes // the bits that the host can write
	lastSerial *uint64      // of a mapping
	link       []byte
	mappings   []mappingRecord
	doorbells  *[doorbellCount]paddedDoorbell
	sqs        *[queueIDs]sqRecord
	cqs        *[queueIDs]cqRecord
	slots      [][]slot // by completion queue
	controller *nvmf.ControllerState
}

// layout lists the sections, given those that a predecessor saved.
// docs/internals/state-block.md says how to add or change one.
func layout(saved []handover.Section) []handover.Section {
	slots := section[slot]("slots", 1, queueIDs) // Each record is all the slots of one queue.
	slots.RecordBytes *= max(maxInFlight, handover.Find(saved, "slots").RecordBytes/slots.RecordBytes)
	return []handover.Section{
		section[deviceRecord]("device", 1, 1),
		section[registers]("registers", 1, 1),
		section[configBytes]("config", 1, 1),
		section[uint64]("mapping-serial", 1, 1),
		section[[LinkStateBytes]byte]("link", 1, 1),
		section[mappingRecord]("mappings", 1, MaxRanges+spareRecords),
		section[paddedDoorbell]("doorbells", 1, doorbellCount),
		section[sqRecord]("sqs", 1, queueIDs),
		section[cqRecord]("cqs", 1, queueIDs),
		slots,
		section[nvmf.ControllerState]("controller", 1, 1),
	}
}

func section[T any](tag string, version uint32, records int) handover.Section {
	return handover.Section{Tag: tag, Version: version, RecordBytes: int(unsafe.Sizeof(*new(T))), Records: records}
}

// openBlock returns a block with the sections that are saved in fd, or an empty one if there are none.
func openBlock(fd int, saved []handover.Section) (*block, error) {
	file, err := handover.OpenBlock(blockMagic, layout(saved), fd, saved)
	if err != nil {
		return nil, err
	}
	slots := handover.Records[slot](file, "slots")
	return &block{
		file:       file,
		device:     &handover.Records[deviceRecord](file, "device")[0],
		registers:  &handover.Records[registers](file, "registers")[0],
		config:     &handover.Records[configBytes](file, "config")[0],
		lastSerial: &handover.Records[uint64](file, "mapping-serial")[0],
		link:       handover.Records[byte](file, "link"),
		mappings:   handover.Records[mappingRecord](file, "mappings"),
		doorbells:  (*[doorbellCount]paddedDoorbell)(handover.Records[paddedDoorbell](file, "doorbells")),
		sqs:        (*[queueIDs]sqRecord)(handover.Records[sqRecord](file, "sqs")),
		cqs:        (*[queueIDs]cqRecord)(handover.Records[cqRecord](file, "cqs")),
		slots:      slices.Collect(slices.Chunk(slots, len(slots)/handover.Find(file.Sections, "slots").Records)),
		controller: &handover.Records[nvmf.ControllerState](file, "controller")[0],
	}, nil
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
