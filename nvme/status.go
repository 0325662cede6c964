package nvme

import "fmt"

// Status is the status field of a completion, without the phase tag: the code in bits 0-7, its type in bits 8-10,
// and then the retry delay and flags (NVMe 1.4, 4.6.1).
type Status uint16

// Flags that may accompany any status (NVMe 1.4, 4.6.1).
const (
	More       Status = 1 << 13 // the error log has an entry for the command
	DoNotRetry Status = 1 << 14
)

// Generic statuses (NVMe 1.4, 4.6.1).
const (
	Success                 Status = 0x000
	InvalidOpcode           Status = 0x001
	InvalidField            Status = 0x002
	CommandIDConflict       Status = 0x003
	DataTransferError       Status = 0x004
	InternalError           Status = 0x006
	AbortRequested          Status = 0x007
	AbortedSQDeletion       Status = 0x008
	InvalidNamespace        Status = 0x00b
	CommandSequenceError    Status = 0x00c
	InvalidSGLSegment       Status = 0x00d
	InvalidSGLCount         Status = 0x00e
	InvalidSGLLength        Status = 0x00f
	InvalidSGLType          Status = 0x011
	InvalidPRPOffset        Status = 0x013
	InvalidSGLOffset        Status = 0x016
	KeepAliveExpired        Status = 0x019
	InvalidSGLGranularity   Status = 0x01e
	NamespaceWriteProtected Status = 0x020
	CommandInterrupted      Status = 0x021
	TransientTransportError Status = 0x022
	LBAOutOfRange           Status = 0x080
	CapacityExceeded        Status = 0x081
	NamespaceNotReady       Status = 0x082
	ReservationConflict     Status = 0x083
)

// Command-specific statuses (NVMe 1.4, 4.6.1).
const (
	InvalidCQ                   Status = 0x100
	InvalidQueueID              Status = 0x101
	InvalidQueueSize            Status = 0x102
	AbortLimitExceeded          Status = 0x103
	AsyncEventLimitExceeded     Status = 0x105
	InvalidInterruptVector      Status = 0x108
	InvalidLogPage              Status = 0x109
	InvalidQueueDeletion        Status = 0x10c
	FeatureNotSaveable          Status = 0x10d
	FeatureNotChangeable        Status = 0x10e
	FeatureNotNamespaceSpecific Status = 0x10f
)

// Statuses specific to Fabrics commands (NVMe 2.1, 4.2.3). I/O commands give 0x180 to 0x182 other meanings.
const (
	ConnectIncompatibleFormat Status = 0x180
	ConnectControllerBusy     Status = 0x181
	ConnectInvalidParameters  Status = 0x182
	ConnectInvalidHost        Status = 0x184
	DiscoverRestart           Status = 0x190
	AuthenticationRequired    Status = 0x191
)

// Media and data integrity statuses (NVMe 1.4, 4.6.1).
const (
	WriteFault           Status = 0x280
	UnrecoveredReadError Status = 0x281
	CompareFailure       Status = 0x285
	AccessDenied         Status = 0x286
)

// Path-related statuses (NVMe 1.4, 4.6.1).
const (
	InternalPathError   Status = 0x300
	ANAPersistentLoss   Status = 0x301
	ANAInaccessible     Status = 0x302
	ANATransition       Status = 0x303
	ControllerPathError Status = 0x360
	HostPathError       Status = 0x370
	AbortedByHost       Status = 0x371
)

// Code returns the code and its type, for comparison with the constants.
func (s Status) Code() Status { return s & 0x7ff }

// IsPathError reports whether the command might succeed on another path.
func (s Status) IsPathError() bool { return s&0x700 == 0x300 }

func (s Status) String() string {
	name, known := statusNames[s.Code()]
	if !known {
		name = "status"
	}
	return fmt.Sprintf("%s (%#03x)", name, uint16(s.Code()))
}

// Err returns nil for success, and otherwise a StatusError.
func (s Status) Err() error {
	if s.Code() == Success {
		return nil
	}
	return StatusError{s}
}

// StatusError is a failed command's status as an error.
type StatusError struct{ Status Status }

func (e StatusError) Error() string { return e.Status.String() }

var statusNames = map[Status]string{
	Success:                     "success",
	InvalidOpcode:               "invalid command opcode",
	InvalidField:                "invalid field in command",
	CommandIDConflict:           "command ID conflict",
	DataTransferError:           "data transfer error",
	InternalError:               "internal error",
	AbortRequested:              "command abort requested",
	AbortedSQDeletion:           "command aborted by submission queue deletion",
	AbortedFailedFused:          "command aborted because its fused command failed",
	AbortedMissingFused:         "command aborted because its fused command is missing",
	AtomicWriteUnitExceeded:     "atomic write unit exceeded",
	InvalidNamespace:            "invalid namespace or format",
	CommandSequenceError:        "command sequence error",
	InvalidSGLSegment:           "invalid SGL segment descriptor",
	InvalidSGLCount:             "invalid number of SGL descriptors",
	InvalidSGLLength:            "data SGL length invalid",
	InvalidSGLType:              "SGL descriptor type invalid",
	InvalidPRPOffset:            "PRP offset invalid",
	InvalidSGLOffset:            "SGL offset invalid",
	KeepAliveExpired:            "keep alive timer expired",
	InvalidSGLGranularity:       "SGL data block granularity invalid",
	NamespaceWriteProtected:     "namespace is write protected",
	CommandInterrupted:          "command interrupted",
	TransientTransportError:     "transient transport error",
	LBAOutOfRange:               "LBA out of range",
	CapacityExceeded:            "capacity exceeded",
	NamespaceNotReady:           "namespace not ready",
	ReservationConflict:         "reservation conflict",
	InvalidCQ:                   "completion queue invalid",
	InvalidQueueID:              "invalid queue identifier",
	InvalidQueueSize:            "invalid queue size",
	AbortLimitExceeded:          "abort command limit exceeded",
	AsyncEventLimitExceeded:     "asynchronous event request limit exceeded",
	InvalidInterruptVector:      "invalid interrupt vector",
	InvalidLogPage:              "invalid log page",
	InvalidQueueDeletion:        "invalid queue deletion",
	FeatureNotSaveable:          "feature identifier not saveable",
	FeatureNotChangeable:        "feature not changeable",
	FeatureNotNamespaceSpecific: "feature not namespace specific",
	CommandSizeLimitExceeded:    "command size limit exceeded",
	IncompatibleNamespace:       "incompatible namespace or format",
	OverlappingIORange:          "overlapping I/O range",
	ConnectIncompatibleFormat:   "incompatible connect format",
	ConnectControllerBusy:       "controller busy",
	ConnectInvalidParameters:    "invalid connect parameters",
	ConnectInvalidHost:          "host not allowed",
	DiscoverRestart:             "restart discovery",
	AuthenticationRequired:      "authentication required",
	WriteFault:                  "write fault",
	UnrecoveredReadError:        "unrecovered read error",
	CompareFailure:              "compare failure",
	AccessDenied:                "access denied",
	InternalPathError:           "internal path error",
	ANAPersistentLoss:           "asymmetric access persistent loss",
	ANAInaccessible:             "asymmetric access inaccessible",
	ANATransition:               "asymmetric access transition",
	ControllerPathError:         "controller pathing error",
	HostPathError:               "host pathing error",
	AbortedByHost:               "command aborted by host",
}
