package tcp

import (
	"context"
)

// enableRetryDelays sets Advanced Command Retry Enable, without which a controller names no retry delay in a status
// (NVMe 1.4, Host Behavior Support). A controller that has no delays is not asked, and one may refuse.
func (c *Controller) enableRetryDelays(ctx context.Context) error {
	const featureHostBehavior, hostBehaviorBytes = 0x16, 512
	if c.info.Identify.CRDT == [3]uint16{} {
		return nil
	}
	behavior := make([]byte, hostBehaviorBytes)
	behavior[0] = 1
	if _, err := c.execute(ctx, "enable retry delays", setFeature(featureHostBehavior, 0), behavior); err != nil && !isRefusal(err) {
		return err
	}
	return nil
}
