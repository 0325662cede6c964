package remote

import (
	"context"
	"net"
	"time"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

// simReservations is a namespace's reservations at the simulated target.
type simReservations struct {
	reservation.State
	refuses  uint32 // Acquire fails with this action or a higher one, unless it is zero
	admitted []*simCommand

	// These break the target, to show that the simulation notices.
	admitsAll, fakesAbort bool
}

// admit checks a command as it arrives, as Linux and SPDK do. So only an abort stops one that has arrived.
func (rs *simReservations) admit(c *simCommand) {
	switch {
	case rs == nil || c.Opcode >= nvme.OpReservationRegister:
	case rs.admitsAll || rs.Allows(c.conn.controller.hostID, c.Opcode == nvme.OpRead):
		rs.admitted = append(rs.admitted, c)
	default:
		c.status = nvme.ReservationConflict | nvme.DoNotRetry
	}
}

func (rs *simReservations) execute(c *simCommand) (read []byte) {
	action, acquires := c.CDW10&reservation.ActionMask, c.Opcode == nvme.OpReservationAcquire
	switch {
	case c.Opcode == nvme.OpReservationReport:
		return append(rs.Report(), make([]byte, nvme.PageBytes)...)[:nvme.PageBytes]
	case acquires && rs.refuses != 0 && action >= rs.refuses:
		c.status = nvme.InvalidField
		return nil
	}
	var keys nvme.ReservationKeys
	_ = nvme.Unmarshal(append(c.data, make([]byte, 8)...), &keys)
	rs.State, c.status = rs.Execute(c.conn.controller.hostID, &c.Command, keys)
	if acquires && action == reservation.PreemptAndAbort && c.status == nvme.Success && !rs.fakesAbort {
		for _, victim := range rs.admitted {
			if rs.Find(victim.conn.controller.hostID) == nil {
				victim.status = nvme.AbortRequested
			}
		}
	}
	return nil
}

// forget restarts the target, which keeps its blocks and nothing else.
func (w *world) forget(ports ...*simPort) {
	w.losePower(ports...)
	w.disk.reservations.State = reservation.State{}
}

// freezeHead stops a port and its keep-alive timers. When it thaws, it runs what was sent to it meanwhile.
func (w *world) freezeHead(p *simPort, span time.Duration) {
	p.silent = true
	for _, c := range p.controllers {
		if c.alive() {
			c.expires = c.expires.Add(span)
		}
	}
	w.after(span, func() { p.silent = false })
}

// simCard is a daemon with one volume. Cards share the world's pollers.
type simCard struct {
	*drive
	world     *world
	fabric    *Fabric
	spec      Spec
	frozen    bool // what it sends stays in its sockets
	processes uint32
}

func (w *world) newCard(name string, ports ...*simPort) *simCard {
	if w.disk.reservations == nil {
		w.disk.reservations = new(simReservations)
	}
	c := &simCard{world: w, spec: directSpec(ports...)}
	c.spec.Exclusive = &Exclusive{Card: "nqn.2014-08.org.nvmexpress:uuid:" + name + "0000000-0000-4000-8000-000000000000", Generation: 1}
	w.cards = append(w.cards, c)
	c.boot()
	return c
}

func (c *simCard) boot() {
	c.fabric = NewFabric(Config{Pollers: c.world.pollers})
	c.processes++
	c.fabric.jitterSeed = 1
	c.fabric.sessionNumber.Store(c.processes << 16)
	c.fabric.dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := c.world.dial(ctx, network, address)
		if simulated, ok := conn.(*simConn); ok {
			simulated.card = c
		}
		return conn, err
	}
}

// with changes the card's settings for its next volume.
func (c *simCard) with(change func(*Exclusive)) *simCard {
	if c.spec.Exclusive != nil {
		c.spec.Exclusive = new(*c.spec.Exclusive)
		change(c.spec.Exclusive)
	}
	return c
}

func takeOver(e *Exclusive) { e.TakeOver = true }

func reboot(e *Exclusive) { e.Generation++ }

func (c *simCard) tryAttach() (err error) {
	var v *Volume
	c.world.call(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		v, err = c.fabric.Attach(ctx, c.spec)
	})
	if err == nil {
		c.drive = c.world.open(v, v)
	}
	return err
}

func (c *simCard) attach() *simCard {
	c.world.t.Helper()
	must(c.world.t, c.tryAttach())
	c.world.settle()
	return c
}

// restore ends the card's process, and starts another from a stored identity.
func (c *simCard) restore(stored Identity) *simCard {
	c.world.call(c.fabric.Close)
	c.boot()
	v, err := c.fabric.Restore(c.spec, stored, false)
	must(c.world.t, err)
	c.drive = c.world.open(v, v)
	return c
}
