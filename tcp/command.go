package tcp

import (
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/list"
	"github.com/npid-project/npid/nvme"
)

// Command is one I/O command. Its submitter owns the memory, and may reuse it from Done on.
type Command struct {
	// NVMe is sent as it is, but for its id and data pointer. The opcode gives the data's direction.
	NVMe nvme.Command
	// Data is the sequence of the whole request, or nil. The queue runs slices
	// of it and never changes it, so it can be submitted again.
	Data *accel.Sequence
	// Offset and Size select this command's part of Data: whole cipher blocks,
	// and at most Info.MaxTransferBytes.
	Offset, Size int
	// TakeFirst copies all of a write's data to a bounce buffer before its command is sent. Then the connection
	// survives even if the write's memory is unmapped.
	TakeFirst bool
	// First is the command before this one, if this one has nvme.FlagsFuseSecond. Only a Share takes such a pair.
	// Each gets its own Done. Abandon withdraws both or does nothing, so their data must last until then.
	First *Command
	// ControllerID is set when a Share gives the command to a queue. With Pinned it says which controller must get it.
	ControllerID uint16
	Pinned       bool
	// Done receives the result. Bind it once, not for each I/O.
	Done func(Result)
	// Sent is set to the poller's time when the command gets its id, and so stops waiting for the queue.
	Sent time.Duration

	result    Result
	submitted bool // only with the build tag "invariants"
	slot      *slot
	node      list.Node[Command] // in the queue's backlog or finished

	// These are set while a Share has the command in flight.
	share     *Share
	queue     *Queue
	admitted  time.Duration
	slow      bool
	shareNode list.Node[Command] // in the share's waiting or inFlight
}

// Outcome is what became of a command.
type Outcome uint8

// The outcomes.
const (
	// Answered means that the target completed the command.
	Answered Outcome = iota
	// BadDigest means that the target completed a read whose data arrived damaged.
	BadDigest
	// NotSent means that no byte of the command left this machine, and none will.
	NotSent
	// Unknown means that the connection ended first. The target may have run the command, or may yet.
	Unknown
)

var outcomeNames = []string{"answered", "bad digest", "not sent", "unknown"}

func (o Outcome) String() string { return nameOf(outcomeNames, uint8(o)) }

// Result ends a command.
type Result struct {
	Outcome Outcome
	// Status is the target's, if it Answered. It is Success only if all data was moved as well.
	Status nvme.Status
	// DataErr is why the command's own sequence failed, if it did. Sending it again will not help.
	DataErr error
}

// Bits 0 and 1 of an opcode, or of a Fabrics command type, give the direction of its data (NVMe 1.4, 5 and 6).
const (
	directionMask  = 3
	toController   = 1
	fromController = 2
)

func directionOf(command *nvme.Command) uint8 {
	if command.Opcode == nvme.OpFabrics {
		return uint8(command.NSID) & directionMask
	}
	return command.Opcode & directionMask
}

// setDataPointer describes size bytes, in the capsule or in data PDUs (NVMe/TCP 1.0, 3.3.2).
func setDataPointer(command *nvme.Command, size int, inCapsule bool) {
	descriptor := nvme.SGLDescriptor{Length: uint32(size), Type: nvme.SGLTransportData}
	if inCapsule {
		descriptor.Type = nvme.SGLInCapsule
	}
	command.SetSGL(descriptor)
}
