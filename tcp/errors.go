package tcp

import "errors"

// Failures that callers tell apart, with errors.Is. A refused command is an nvme.StatusError, and a protocol
// violation by either end is a *pdu.Error.
var (
	ErrAuthentication = errors.New("authentication failed")
	ErrNoSubsystem    = errors.New("the target does not serve this subsystem")
	ErrDigestDeclined = errors.New("the target declined a required digest")
	ErrTimeout        = errors.New("the target did not answer in time")
	ErrClosed         = errors.New("the controller is closed")
)
