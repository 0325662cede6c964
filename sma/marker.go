package sma

import (
	"errors"
	"io/fs"
	"os"
	"sync"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/poller"
)

// markerFolder, in the run folder, has an empty file for each mark of each volume.
const markerFolder = "writes"

// mark is something that a successor must know, if this process dies, of a volume's writes.
type mark string

const (
	// written: some may have been in flight.
	written mark = ".written"
	// fenced: some were given up, and may yet land.
	fenced mark = ".fenced"
)

// marker keeps one volume's marks. They change seldom and the folder is in memory, so a poller may do it.
type marker struct {
	prefix string
	log    *zap.Logger

	mu     sync.Mutex
	frozen bool
}

func (k *marker) has(which mark) bool {
	_, err := os.Stat(k.prefix + string(which))
	return !errors.Is(err, fs.ErrNotExist)
}

func (k *marker) put(which mark, on bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch path := k.prefix + string(which); {
	case k.frozen:
	case !on:
		os.Remove(path) // One that stays costs a successor a wait, and nothing more.
	default:
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			k.log.Error("cannot record that writes are in flight, so a restart would not wait for them", zap.Error(err))
		}
	}
}

func (k *marker) unset(which mark) { k.put(which, false) }

// freeze leaves the marks to whoever has the volume next.
func (k *marker) freeze() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.frozen = true
}

// markingDevice sets the mark "written" before a channel's first write.
type markingDevice struct {
	bdev.Device
	marker *marker
}

func (d markingDevice) Open(p *poller.Poller) bdev.Channel {
	return &markingChannel{Channel: d.Device.Open(p), marker: d.marker}
}

type markingChannel struct {
	bdev.Channel
	marker *marker // nil once it is set
}

func (c *markingChannel) Submit(r *bdev.Request) {
	if c.marker != nil && r.Op.Modifies() {
		c.marker.put(written, true)
		c.marker = nil
	}
	c.Channel.Submit(r)
}
