package nvmf

import (
	"fmt"
	"sync/atomic"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/nvme"
)

// MaxQueues is the most I/O queue pairs that a controller can have.
const MaxQueues = 64

const (
	stateVersion    = 1 // marks a state as initialized; package npi versions the layout
	errorLogEntries = 64
)

// ControllerState is all that a controller remembers. It has a fixed size and
// no pointers, so that it can lie in shared memory for a successor process to
// adopt. Align it to 64 bytes. The zero value is a new controller.
//
// Its layout is a saved format. Add a field only at the end, and make zero its
// default: docs/internals/state-block.md has the rules.
type ControllerState struct {
	queues [MaxQueues]queueCounters

	version uint32
	used    uint8 // an admin command came since the last reset
	running uint8 // one came since the last shutdown
	cache   reportedCache
	_       uint8

	features features
	events   events

	createdUnix      int64
	resets           uint64
	unsafeShutdowns  uint64
	busyMilliseconds atomic.Uint64

	// Controller.errorMu guards these.
	mediaErrors uint64
	errorCount  uint64
	errors      [errorLogEntries]nvme.ErrorEntry // a ring, indexed by the entry's count

	// absent has the NSIDs that the host knows to have no namespace.
	absent namespaceSet
	extra  extraFeatures
	_      [32]byte
}

// queueCounters fills a cache line, since each queue may have its own poller.
type queueCounters struct {
	reads, sectorsRead     commit.Counter
	writes, sectorsWritten commit.Counter
	_                      [32]byte
}

// reportedCache is what Identify has told the host about a volatile write cache. Only release ebb7979 said that there was none.
type reportedCache uint8

const (
	cacheUnreported reportedCache = iota
	cachePresent
	cacheAbsent
)

// Validate says why a predecessor's state cannot be adopted, or returns nil.
// No value of the other fields can do harm.
func (s *ControllerState) Validate() error {
	switch {
	case s.version > stateVersion:
		return fmt.Errorf("controller state has version %d, and this program knows %d", s.version, stateVersion)
	case s.cache > cacheAbsent:
		return fmt.Errorf("controller state is damaged: write cache is %d", s.cache)
	}
	return nil
}
