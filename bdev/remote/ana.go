package remote

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// Sizes in the ANA log (NVMe 1.4, 5.14.1).
const (
	anaHeaderBytes = 16
	anaGroupBytes  = 32
	nsidBytes      = 4

	maxANALogBytes = 4 << 20
	// spareANAGroups allows for targets that list groups with no namespace.
	spareANAGroups = 128
)

var errANALogCut = errors.New("ANA log is longer than what was read")

// anaLog is one controller's ANA states.
type anaLog struct {
	changeCount uint64
	groups      map[uint32]ANAState
	namespaces  map[uint32]ANAState
}

// stateOf prefers the log's own list, since a namespace may have changed group since it was identified.
func (l *anaLog) stateOf(ns *namespace) ANAState {
	if state, listed := l.namespaces[ns.nsid]; listed {
		return state
	}
	if state, listed := l.groups[ns.anaGroup]; listed {
		return state
	}
	return ANAInaccessible
}

func parseANALog(wire []byte) (*anaLog, error) {
	if len(wire) < anaHeaderBytes {
		return nil, errANALogCut
	}
	le := binary.LittleEndian
	log := &anaLog{changeCount: le.Uint64(wire), groups: map[uint32]ANAState{}, namespaces: map[uint32]ANAState{}}
	rest := wire[anaHeaderBytes:]
	for range le.Uint16(wire[8:]) {
		if len(rest) < anaGroupBytes {
			return nil, errANALogCut
		}
		group, nsids, state := le.Uint32(rest), le.Uint32(rest[4:]), ANAState(rest[16]&0x0f)
		rest = rest[anaGroupBytes:]
		if uint64(nsids) > uint64(len(rest)/nsidBytes) {
			return nil, errANALogCut
		}
		if state == 0 || state > ANAPersistentLoss && state != ANAChange {
			state = ANAInaccessible // An unknown state must not fail the other groups.
		}
		log.groups[group] = state
		for range nsids {
			log.namespaces[le.Uint32(rest)] = state
			rest = rest[nsidBytes:]
		}
	}
	return log, nil
}

// readANALog sizes its request by the namespaces that exist, since the largest
// log that Identify allows can be gigabytes. It asks for more only if that was too little.
func readANALog(ctx context.Context, c *tcp.Controller) (*anaLog, error) {
	active, err := c.ActiveNamespaces(ctx)
	if err != nil {
		return nil, err
	}
	groups := min(int(c.Info().Identify.NANAGRPID), len(active)+spareANAGroups)
	size := anaHeaderBytes + groups*anaGroupBytes + len(active)*nsidBytes
	for attempt := 0; ; attempt++ {
		size = min(size, maxANALogBytes)
		log, err := readANALogOnce(ctx, c, size)
		switch {
		case err == nil:
			return log, nil
		case attempt == anaAttempts:
			return nil, fmt.Errorf("read the ANA log: %w", err)
		case errors.Is(err, errANALogCut), refused(err): // Linux's target refuses a short read.
			size *= 2
		case !errors.Is(err, errANALogChanged):
			return nil, fmt.Errorf("read the ANA log: %w", err)
		}
	}
}

const anaAttempts = 10

var errANALogChanged = errors.New("ANA log changed while it was read")

func readANALogOnce(ctx context.Context, c *tcp.Controller, size int) (*anaLog, error) {
	wire := make([]byte, size)
	if err := c.ReadLog(ctx, nvme.LogANA, 0, wire); err != nil {
		return nil, err
	}
	log, err := parseANALog(wire)
	if err != nil || size <= c.Info().MaxTransferBytes {
		return log, err
	}
	header := wire[:anaHeaderBytes] // The log came in parts, so check that it did not change between them.
	if err := c.ReadLog(ctx, nvme.LogANA, 0, header); err != nil {
		return nil, err
	}
	if binary.LittleEndian.Uint64(header) != log.changeCount {
		return nil, errANALogChanged
	}
	return log, nil
}
