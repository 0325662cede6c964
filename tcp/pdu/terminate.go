package pdu

import "fmt"

// FatalStatus is the reason in a termination request.
type FatalStatus uint16

// The reasons (NVMe/TCP 1.0, 3.6.2.4 and 3.6.2.5).
const (
	InvalidHeaderField   FatalStatus = 1
	SequenceError        FatalStatus = 2
	HeaderDigestError    FatalStatus = 3
	DataOutOfRange       FatalStatus = 4
	LimitExceeded        FatalStatus = 5 // of R2Ts, from a host; of MAXH2CDATA, from a controller
	UnsupportedParameter FatalStatus = 6
)

var fatalNames = [...]string{
	InvalidHeaderField:   "invalid PDU header field",
	SequenceError:        "PDU sequence error",
	HeaderDigestError:    "header digest error",
	DataOutOfRange:       "data transfer out of range",
	LimitExceeded:        "transfer limit exceeded",
	UnsupportedParameter: "unsupported parameter",
}

func (s FatalStatus) String() string {
	if s == 0 || int(s) >= len(fatalNames) {
		return fmt.Sprintf("fatal error %#x", uint16(s))
	}
	return fatalNames[s]
}

// Error is a protocol violation. It ends the connection (NVMe/TCP 1.0, 3.5).
type Error struct {
	Status FatalStatus
	Info   uint32 // the offset of the field at fault, or the header digest received
	Reason string // for people; it is not sent
}

func (e *Error) Error() string { return e.Status.String() + ": " + e.Reason }

// Errorf returns an Error with a formatted reason.
func Errorf(status FatalStatus, info uint32, format string, args ...any) *Error {
	return &Error{Status: status, Info: info, Reason: fmt.Sprintf(format, args...)}
}

// InvalidField returns the Error for the header field at the given offset.
func InvalidField(field uint32, format string, args ...any) *Error {
	return Errorf(InvalidHeaderField, field, format, args...)
}

const (
	fieldFatalStatus = 8
	fieldFatalInfo   = 10
)

// PutTerm writes a whole termination request of at most MaxTermBytes, and returns its length. offender starts with
// the PDU at fault, whose header the request quotes (NVMe/TCP 1.0, 3.5).
func (f Framing) PutTerm(wire []byte, e *Error, offender []byte) int {
	direction := TypeC2HTerm
	if f.FromHost {
		direction = TypeH2CTerm
	}
	quoted := CommonBytes
	if len(offender) > 0 && Type(offender[FieldType]).known() {
		quoted = kinds[offender[FieldType]].headerBytes
	}
	size := shortHeaderBytes + copy(wire[shortHeaderBytes:], offender[:min(quoted, len(offender))])
	clear(wire[:shortHeaderBytes])
	putCommon(wire, direction, size)
	le.PutUint16(wire[fieldFatalStatus:], uint16(e.Status))
	le.PutUint32(wire[fieldFatalInfo:], e.Info)
	return size
}

// TermOf returns the error that a parsed termination request reports.
func TermOf(wire []byte) *Error {
	info := le.Uint32(wire[fieldFatalInfo:])
	return Errorf(FatalStatus(le.Uint16(wire[fieldFatalStatus:])), info, "reported by the peer, with information %#x", info)
}
