package model

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/content"
)

// contentPatience is how long an attach waits for the first blocks, if all that they can bring is a warning.
const contentPatience = 2 * time.Second

// contentFinding is what looked wrong in a volume's first blocks, and the key to look again with.
type contentFinding struct {
	warning string
	key     *crypto.Key
}

// checkContent looks at a new volume's first blocks, before a host can write to them.
func (m *Model) checkContent(ctx context.Context, v *volume, wanted *Attachment) error {
	key, mode := wanted.key, m.config.Volumes.ContentCheck
	if key == nil || mode == config.ContentOff {
		return nil
	}
	patience := m.config.Volumes.AttachTimeout
	if mode == config.ContentWarn {
		patience = min(patience, contentPatience)
	}
	warning, err := m.inspectContent(ctx, v, key, patience)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case mode == config.ContentRefuse && err != nil:
		return Errorf(Unreachable, "volume %s is refused by volumes.content_check: %v", v.id, err)
	case mode == config.ContentRefuse && warning != "":
		return Errorf(FailedPrecondition, "volume %s is refused by volumes.content_check: %s", v.id, warning)
	case warning == content.Compressed && !wanted.overwritten:
		return Errorf(FailedPrecondition, "volume %s is refused: %s", v.id, warning)
	case err != nil:
		v.log.Warn("the volume is attached without a check of its content", zap.Error(err))
	case warning != "":
		v.log.Warn(warning)
		v.content = contentFinding{warning, key}
	}
	return nil
}

// recheckContent drops a warning that no longer holds, as when the host has made a new file system.
func (m *Model) recheckContent(ctx context.Context, v *volume) {
	found := v.content
	if found.warning == "" {
		return
	}
	var err error
	if found.key.CheckValue() != v.record.KeyCheck {
		found.warning = ""
	} else if found.warning, err = m.inspectContent(ctx, v, found.key, contentPatience); err != nil {
		return
	}
	m.publish(func() { v.content = found })
}

func (m *Model) inspectContent(ctx context.Context, v *volume, key *crypto.Key, patience time.Duration) (warning string, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	warning, err = content.Inspect(ctx, m.parts.DataPath.Pollers[0], v.stack.remote, key, layouts[v.record.Spec.Encryption.Layout], v.record.Spec.Compress)
	if err != nil {
		return "", fmt.Errorf("cannot read its first blocks: %w", err)
	}
	return warning, nil
}
