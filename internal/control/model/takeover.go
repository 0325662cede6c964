package model

import (
	"cmp"
	"context"
	"errors"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/control/config"
)

// checkBeforeTakeOver tries a request's key or passphrase while the holder still has the volume, since a takeover
// cannot be undone. The attach checks again afterwards, because the holder may write until then.
func (m *Model) checkBeforeTakeOver(ctx context.Context, v *volume, wanted *Attachment) error {
	refusesContent := wanted.key != nil && m.config.Volumes.ContentCheck == config.ContentRefuse
	if !wanted.takeOver || wanted.luks == nil && !refusesContent && !wanted.spec.Compress {
		return nil
	}
	if wanted.luks.GetFormat() && wanted.pin != "" {
		return errPinBeforeFormat
	}
	spec := m.remoteSpec(v, v.record, wanted.connection)
	spec.Exclusive.Incoming, spec.Changed = true, nil
	limited, cancel := context.WithTimeout(ctx, m.config.Volumes.AttachTimeout)
	defer cancel()
	opened, err := m.parts.Fabric.Attach(limited, spec)
	if err != nil {
		return Errorf(attachErrorKind(ctx, err), "attach volume %s: %v", remoteID(wanted.spec), err)
	}
	defer func() { _ = opened.Close(m.ctx) }() // It has only read.
	if err := checkCompressedBlocks(wanted.spec, opened.Info().BlockBytes); err != nil {
		return err
	}
	if wanted.luks != nil {
		err = m.tryHeader(ctx, v, opened, wanted)
	} else if refusesContent {
		trial := m.newVolume(v.id, v.record)
		trial.stack = &stack{remote: opened}
		err = m.checkContent(ctx, trial, wanted)
	}
	if err != nil && KindOf(err) == Unreachable { // A holder that is not npid may forbid reads.
		return nil
	}
	return err
}

var errPinBeforeFormat = Invalidf(keyCheckField, "cannot be known before the volume is formatted")

// tryHeader gives the refusal that connectLUKS would, and writes nothing.
func (m *Model) tryHeader(ctx context.Context, v *volume, opened *remote.Volume, wanted *Attachment) error {
	ctx, cancel := m.headerContext(ctx)
	defer cancel()
	header, err := luks.Read(ctx, m.storage(v, opened))
	switch format := wanted.luks.Format; {
	case format && errors.Is(err, luks.ErrNoHeader):
		return nil
	case format && err == nil:
		err = luks.ErrHasHeader
	case err == nil:
		var keys luks.Keys
		if keys, err = unlockHeader(ctx, header, wanted.secrets.Passphrase); err == nil {
			err = cmp.Or(checkPin(wanted.pin, checkValue(keys.Key)), checkHeaderCompresses(wanted.spec, header))
		}
	}
	return m.headerError(ctx, v, err)
}
