package nvmf

import (
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// logLatency is in the vendor specific range. It is not C0h, which tools read as the OCP's health log.
const logLatency = 0xd0

// latencyLog describes one namespace, and nothing of its neighbours. docs/reference/controller.md has the layout.
type latencyLog struct {
	Signature             [4]byte
	Version, Buckets      uint16
	NSID                  uint32
	FirstBoundNanoseconds uint32
	ID                    [16]byte
	Throttled             uint64
	ThrottledNanoseconds  uint64
	_                     [16]byte
	Read, Write           loggedOperation
	_                     [16]byte
}

type loggedOperation struct {
	Commands, Errors, Bytes, Nanoseconds uint64
	Latency                              [bdev.LatencyBuckets]uint64
}

func logOperation(s *bdev.OperationStats) loggedOperation {
	return loggedOperation{s.Commands, s.Errors, s.Bytes, uint64(s.Time), s.Latency}
}

func (ns *namespace) latencyLog() []byte {
	s := ns.disk.Summary()
	return nvme.Marshal(&latencyLog{
		Signature: [4]byte{'N', 'P', 'I', 'D'}, Version: 1, Buckets: bdev.LatencyBuckets,
		NSID: ns.nsid, FirstBoundNanoseconds: uint32(bdev.LatencyBound(0)), ID: ns.id,
		Throttled: s.Throttling.Delays, ThrottledNanoseconds: uint64(s.Throttling.Delayed),
		Read: logOperation(&s.Read), Write: logOperation(&s.Write),
	})
}
