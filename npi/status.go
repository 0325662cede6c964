package npi

import "github.com/npid-project/npid/nvme"

// Status describes a function.
type Status struct {
	Attached    bool   // a host is there
	HostLost    bool   // it no longer listens, as after a message that timed out
	Ready       bool   // CSTS.RDY
	Failure     string // why CSTS.CFS is set, if it is
	Doorbells   string // trapped, shadow or mapped
	Queues      int    // I/O submission queues
	InFlight    int    // commands, apart from Asynchronous Event Requests
	Mappings    int
	MappedBytes uint64
	Interrupts  uint64 // raised by this process
	Resets      uint64 // of a controller that was enabled or had failed
	Failures    uint64
	Replayed    uint64 // commands taken over from the last predecessor
}

// Status describes the function, or is zero once that has ended. No poller may call it.
func (f *Function) Status() (status Status) {
	f.config.Home.Call(func() {
		if !f.closed {
			status = f.status()
		}
	})
	return status
}

func (f *Function) status() Status {
	registers, t := f.block.registers, f.memory.Table()
	s := Status{
		Attached: f.attached, Ready: registers.csts&nvme.CSTSReady != 0, Failure: f.failure,
		Doorbells: "trapped", InFlight: f.block.unfinished(),
		Mappings: t.Len(), MappedBytes: t.SharedBytes(),
		Interrupts: f.interrupts, Resets: registers.resets, Failures: registers.failures, Replayed: f.replayed,
	}
	s.HostLost = f.host.Lost != nil && f.host.Lost()
	if f.host.Doorbells != nil {
		s.Doorbells = "mapped"
	} else if registers.running != 0 && registers.shadow.inUse() {
		s.Doorbells = "shadow"
	}
	for id := range queueIDs {
		if id != 0 && f.sqs[id] != nil {
			s.Queues++
		}
		if cq := f.cqs[id]; cq != nil {
			s.Interrupts += cq.interrupts.Load()
		}
	}
	return s
}
