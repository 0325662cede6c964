package tcptarget

import (
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// pairUp matches fused commands by the order of their capsules, since their data may come in any order.
func (c *connection) pairUp(m *command) {
	first := c.unpaired
	c.unpaired = nil
	switch {
	case first != nil && m.Command.Fuse() == nvme.FlagsFuseSecond:
		m.fused, m.partner, first.partner = true, first, m
	case first != nil:
		if first.fused = false; first.stage == stagePairing {
			first.execute()
		}
	}
	if c.queue != nil && c.queue.OpensPair(&m.Command) {
		m.fused, c.unpaired = true, m
	}
	if m.fused && m.Command.SGL().Length > bdev.MaxFusedBytes {
		m.sglStatus = nvme.InvalidSGLLength
	}
}

// askForFusedData takes no buffer from the pool, where one command could hold what its partner waits for.
func (m *command) askForFusedData() {
	m.bounce = append(m.bounce[:0], make([]byte, m.Command.SGL().Length)...)
	m.data = m.bounce
	m.proceed()
}

// awaitPartner keeps a fused command that has its data, and runs the pair once both have.
func (m *command) awaitPartner() {
	m.bounce = append(m.bounce[:0], m.data...)
	m.stage, m.data = stagePairing, m.bounce
	if m.partner == nil || m.partner.stage != stagePairing {
		return
	}
	c, first, second := m.connection, m, m.partner
	if m.Command.Fuse() == nvme.FlagsFuseSecond {
		first, second = second, first
	}
	for _, each := range [...]*command{first, second} {
		each.fused, each.partner = false, nil
	}
	if first.damaged || second.damaged {
		first.execute()
		second.execute()
		return
	}
	first.stage, second.stage = stageExecuting, stageExecuting
	c.executing += 2
	c.queue.ExecuteFused(&first.Request, &second.Request)
}
