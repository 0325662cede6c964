package tcp

import (
	"context"
	"errors"
	"fmt"

	"github.com/npid-project/npid/nvme"
)

const (
	maxDiscoveryRecords = 4096
	discoveryAttempts   = 10
)

var errLogChanged = errors.New("the discovery log keeps changing")

// ReadLog fills log, whose length is a multiple of four, from the start of a log page. It uses as few commands as
// the target allows, and the last clears the page's event (NVMe 1.4, 5.14).
func (c *Controller) ReadLog(ctx context.Context, page uint8, nsid uint32, log []byte) error {
	if len(log)%4 != 0 {
		return fmt.Errorf("a log of %d bytes is not whole dwords", len(log))
	}
	for offset := 0; offset < len(log); {
		part := log[offset:min(len(log), offset+c.info.MaxTransferBytes)]
		command := nvme.GetLogPage(page, nsid, uint64(offset), len(part))
		if offset += len(part); offset < len(log) {
			command.CDW10 |= nvme.RetainAsyncEvent
		}
		if _, err := c.execute(ctx, fmt.Sprintf("read log %#02x", page), command, part); err != nil {
			return err
		}
	}
	return nil
}

// DiscoveryLog returns the records of one generation of a discovery controller's log.
func (c *Controller) DiscoveryLog(ctx context.Context) ([]nvme.DiscoveryEntry, error) {
	return readDiscoveryLog(c.info.MaxTransferBytes, func(log []byte) error { return c.ReadLog(ctx, nvme.LogDiscovery, 0, log) })
}

func readDiscoveryLog(commandBytes int, read func(log []byte) error) (entries []nvme.DiscoveryEntry, err error) {
	for range discoveryAttempts {
		entries, err = readGeneration(commandBytes, read)
		if !errors.Is(err, errLogChanged) && !hasStatus(err, nvme.DiscoverRestart) {
			break
		}
	}
	return entries, err
}

// readGeneration reads the header, the whole log from its start, and, if that took several commands, the header
// again. All must agree (NVMe 2.1, Discovery Log Page). A needless last read would make Ceph's service keep a
// snapshot of the log, and answer the next reading from that.
func readGeneration(commandBytes int, read func(log []byte) error) ([]nvme.DiscoveryEntry, error) {
	readRecords := func(count uint64) (header nvme.DiscoveryHeader, records []byte, err error) {
		log := make([]byte, nvme.DiscoveryHeaderBytes+count*nvme.DiscoveryEntryBytes)
		if err = read(log); err == nil {
			err = nvme.Unmarshal(log, &header)
		}
		return header, log[nvme.DiscoveryHeaderBytes:], err
	}
	first, _, err := readRecords(0)
	switch {
	case err != nil:
		return nil, err
	case first.Format != 0:
		return nil, fmt.Errorf("the discovery log has format %d", first.Format)
	case first.Records > maxDiscoveryRecords:
		return nil, fmt.Errorf("the discovery log has %d records, over the limit of %d", first.Records, maxDiscoveryRecords)
	case first.Records == 0:
		return nil, nil
	}
	second, records, err := readRecords(first.Records)
	if err != nil {
		return nil, err
	}
	third := second
	if nvme.DiscoveryHeaderBytes+len(records) > commandBytes {
		if third, _, err = readRecords(0); err != nil {
			return nil, err
		}
	}
	if second != first || third != first {
		return nil, errLogChanged
	}
	entries := make([]nvme.DiscoveryEntry, first.Records)
	return entries, nvme.Unmarshal(records, entries)
}
