package nbd

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/npid-project/npid/nvme"
)

const (
	// maxPayloadBytes is what the protocol lets a client assume.
	maxPayloadBytes = 32 << 20
	// A connection's requests share budgetBytes, and each counts as at least a 128th of it.
	budgetBytes      = 2 * maxPayloadBytes
	leastChargeBytes = budgetBytes / 128
)

// transmit runs requests until the client disconnects, and waits for the last.
func (c *client) transmit(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	budget := semaphore.NewWeighted(budgetBytes)
	for {
		var r request
		if err := binary.Read(c.in, be, &r); err != nil {
			return err
		}
		if r.Magic != magicRequest {
			return fmt.Errorf("%w: request with magic %#x", ErrProtocol, r.Magic)
		}
		if r.Command == cmdDisconnect {
			return nil
		}
		if code := c.vet(&r); code != 0 {
			if err := c.refuse(&r, code); err != nil {
				return err
			}
			continue
		}
		charge := int64(max(r.payloadBytes(), leastChargeBytes))
		if err := budget.Acquire(ctx, charge); err != nil {
			return err
		}
		data := make([]byte, r.payloadBytes())
		if r.Command == cmdWrite {
			if _, err := io.ReadFull(c.in, data); err != nil {
				return err
			}
		}
		running.Go(func() {
			defer budget.Release(charge)
			c.answer(ctx, &r, data)
		})
	}
}

func (r *request) payloadBytes() uint32 {
	if r.Command == cmdRead || r.Command == cmdWrite {
		return r.Length
	}
	return 0
}

// vet returns the error that a request earns without reaching the device, or 0.
func (s *Server) vet(r *request) uint32 {
	stores := r.Command == cmdWrite || r.Command == cmdWriteZeroes
	allowedFlags := cmdFlagFUA
	if r.Command == cmdWriteZeroes {
		allowedFlags |= cmdFlagNoHole
	}
	switch {
	case r.Flags&^allowedFlags != 0, r.payloadBytes() > maxPayloadBytes:
		return errInvalid
	case r.Command == cmdFlush:
		return 0
	case s.ReadOnly && (stores || r.Command == cmdTrim):
		return errPermission
	case !s.offers(r.Command):
		return errInvalid
	case r.Offset <= uint64(s.Bytes) && uint64(r.Length) <= uint64(s.Bytes)-r.Offset:
		return 0
	case stores:
		return errNoSpace
	}
	return errInvalid
}

func (s *Server) offers(command uint16) bool {
	return command == cmdRead || command == cmdWrite ||
		command == cmdTrim && s.CanDeallocate || command == cmdWriteZeroes && s.CanWriteZeroes
}

func (c *client) refuse(r *request, code uint32) error {
	if r.Command == cmdWrite {
		if _, err := io.CopyN(io.Discard, c.in, int64(r.Length)); err != nil {
			return err
		}
	}
	return c.send(simpleReply(r, code))
}

// answer ignores a failure to send: the reading side meets it too.
func (c *client) answer(ctx context.Context, r *request, data []byte) {
	switch err := c.execute(ctx, r, data); {
	case err != nil:
		c.report(err)
		_ = c.send(simpleReply(r, codeOf(err)))
	case r.Command == cmdRead:
		_ = c.send(simpleReply(r, 0), data)
	default:
		_ = c.send(simpleReply(r, 0))
	}
}

func (s *Server) execute(ctx context.Context, r *request, data []byte) (err error) {
	offset, fua := int64(r.Offset), r.Flags&cmdFlagFUA != 0
	switch r.Command {
	case cmdRead:
		return s.Device.ReadAt(ctx, data, offset)
	case cmdWrite:
		if fua {
			return s.Device.WriteThrough(ctx, data, offset)
		}
		return s.Device.WriteAt(ctx, data, offset)
	case cmdTrim:
		err = s.Device.Deallocate(ctx, offset, int64(r.Length))
	case cmdWriteZeroes:
		err = s.Device.WriteZeroes(ctx, offset, int64(r.Length))
	}
	if err == nil && (fua || r.Command == cmdFlush) {
		err = s.Device.Flush(ctx)
	}
	return err
}

func codeOf(err error) uint32 {
	failure, _ := errors.AsType[nvme.StatusError](err)
	switch failure.Status.Code() {
	case nvme.CapacityExceeded:
		return errNoSpace
	case nvme.NamespaceWriteProtected:
		return errPermission
	default:
		return errIO
	}
}

func simpleReply(r *request, code uint32) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(make([]byte, 0, 16), magicSimpleReply), code), r.Cookie)
}
