package tcp

import (
	"cmp"
	"context"

	"github.com/npid-project/npid/nvme"
)

// CommandLimits bound the commands that change blocks without carrying their data. A zero states no limit.
type CommandLimits struct {
	WriteZeroesBytes      uint64
	DeallocateRanges      uint8
	DeallocateRangeBlocks uint32
	DeallocateBlocks      uint64
}

// CommandLimits reads WZSL, DMRL, DMRSL and DMSL. A controller older than NVMe 2.0 may refuse, and then states none.
func (c *Controller) CommandLimits(ctx context.Context) (CommandLimits, error) {
	var id nvme.IdentifyNVMController
	data, err := c.identifyData(ctx, nvme.CNSCommandSetController, 0)
	if err == nil {
		err = nvme.Unmarshal(data, &id)
	}
	if err != nil && !isRefusal(err) {
		return CommandLimits{}, err
	}
	limits := CommandLimits{DeallocateRanges: id.DMRL, DeallocateRangeBlocks: id.DMRSL, DeallocateBlocks: id.DMSL}
	// MDTS is not meant for Write Zeroes, but some controllers apply it, so Linux also falls back on it.
	if shift := cmp.Or(id.WZSL, c.info.Identify.MDTS); shift != 0 {
		limits.WriteZeroesBytes = nvme.PageBytes << min(uint(shift)+c.pageShift, 32)
	}
	return limits, nil
}
