package model

import (
	"context"
	"errors"
	"fmt"
)

// Kind says what a caller can do about an error. Each face maps it to a code of its own.
type Kind int

// The kinds of error.
const (
	Internal           Kind = iota // the daemon or its machine is at fault
	Invalid                        // the request is wrong
	NotFound                       // no such device or volume
	AlreadyExists                  // it exists, with other settings
	FailedPrecondition             // something else must change first
	Exhausted                      // a limit is reached
	Unavailable                    // the daemon is stopping
	Unreachable                    // no target answers
	PermissionDenied               // a target refuses this host
	Canceled                       // the caller gave up
	DeadlineExceeded               // time ran out, and the change may go on
)

// Error is a refusal or a failure.
type Error struct {
	Kind    Kind
	Field   string // of the request, if one is at fault
	Message string
}

func (e *Error) Error() string {
	if e.Field == "" {
		return e.Message
	}
	return e.Field + ": " + e.Message
}

// ErrClosing answers a change that comes too late.
var ErrClosing = Errorf(Unavailable, "the daemon is stopping")

// Errorf returns an error of the given kind.
func Errorf(kind Kind, format string, arguments ...any) error {
	return &Error{Kind: kind, Message: fmt.Sprintf(format, arguments...)}
}

// Invalidf says what is wrong with one field of a request.
func Invalidf(field, format string, arguments ...any) error {
	return &Error{Kind: Invalid, Field: field, Message: fmt.Sprintf(format, arguments...)}
}

// KindOf also knows a context's errors. Any other is Internal.
func KindOf(err error) Kind {
	if typed, ok := errors.AsType[*Error](err); ok {
		return typed.Kind
	}
	switch {
	case errors.Is(err, context.Canceled):
		return Canceled
	case errors.Is(err, context.DeadlineExceeded):
		return DeadlineExceeded
	}
	return Internal
}
