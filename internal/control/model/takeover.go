package model

import (
	"context"

	"go.uber.org/zap"

	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/control/store"
)

// pendingTakeOver is a takeover that an attach has yet to make. It cannot be undone, so the attach first does all
// else that can fail, with the volume incoming.
type pendingTakeOver struct {
	headerKey []byte // what the LUKS2 header gave, while the holder could still change it
}

func (a *Attachment) pendingTakeOver() *pendingTakeOver {
	if !a.takeOver {
		return nil
	}
	return &pendingTakeOver{headerKey: a.luksKeys.Key}
}

// checkWritable says whether a job could write the volume once its attach is complete.
func (a *Attachment) checkWritable(record store.Volume) error {
	record.Remote.Claim.Incoming = record.Remote.Claim.Incoming && !a.takeOver
	return checkWritable(record)
}

// takeOver preempts the volume's holder, if its attach asked for that. No host's I/O may have run yet.
func (m *Model) takeOver(v *volume) error {
	pending, opened := v.pendingTakeOver, v.stack.remote
	if v.pendingTakeOver = nil; pending == nil {
		return nil
	}
	// Not the caller's deadline: the target would finish a preempt that we had walked away from.
	ctx, cancel := context.WithTimeout(m.ctx, m.config.Volumes.AttachTimeout)
	defer cancel()
	if err := opened.TakeOver(ctx); err != nil {
		return Errorf(attachErrorKind(m.ctx, err), "take volume %s over: %v", remoteID(v.record.Spec), err)
	}
	v.record.Remote = opened.Identity()
	if v.record.LUKS == nil || isRekey(v.record.Job) { // A rekey reads the header again by itself.
		return nil
	}
	return m.withHeader(m.ctx, v, opened, func(ctx context.Context, header *luks.Header) error {
		right, err := header.HasKey(ctx, pending.headerKey)
		if err == nil && (!right || header.Layout() != *v.record.LUKS) {
			return Errorf(FailedPrecondition, "the header of volume %s changed during the takeover; attach it again", remoteID(v.record.Spec))
		}
		return err
	})
}

// takeOverStored is takeOver for a volume that has been stored as incoming.
func (m *Model) takeOverStored(v *volume) error {
	if v.pendingTakeOver == nil {
		return nil
	}
	if err := m.takeOver(v); err != nil {
		return err
	}
	if err := m.storeRecord(v, v.record); err != nil {
		v.log.Warn("cannot store that the takeover is complete", zap.Error(err))
	}
	return nil
}
