package host

import (
	"fmt"
	"slices"
	"time"
)

const (
	defaultMemoryBytes = 256 << 20
	defaultTimeout     = time.Minute
)

// Options says how to drive a controller. The zero value behaves like a Linux guest.
type Options struct {
	// Doorbells applies to vfio-user only.
	Doorbells Doorbells
	// Poll creates queues without interrupts. Mapped doorbells imply it.
	Poll bool
	// MemoryBytes is the DMA memory for vfio-user; untouched pages cost nothing. A window brings its own.
	MemoryBytes int
	// Timeout is how long the device may stay silent while it owes an answer. The default is a minute.
	Timeout time.Duration
	// Disabled makes Open leave the controller as it finds it, for the caller to enable.
	Disabled bool
}

// Doorbells says how the driver tells the controller of new entries.
type Doorbells int

// The doorbell modes.
const (
	// DoorbellsAuto does as a VM does. It maps the doorbell page if that is
	// offered, and otherwise sends messages, which shadow doorbells make rare.
	DoorbellsAuto Doorbells = iota
	// DoorbellsTrapped sends a message for every doorbell, like a Windows guest.
	DoorbellsTrapped
	// DoorbellsMapped does as SPDK's initiator does: it needs the page, and polls for completions.
	DoorbellsMapped
)

var doorbellNames = []string{"auto", "trapped", "mapped"}

func (d Doorbells) String() string { return doorbellNames[d] }

// MarshalText returns the mode's name.
func (d Doorbells) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText accepts the names that String returns.
func (d *Doorbells) UnmarshalText(name []byte) error {
	i := slices.Index(doorbellNames, string(name))
	if i < 0 {
		return fmt.Errorf("doorbells must be auto, trapped or mapped, not %q", name)
	}
	*d = Doorbells(i)
	return nil
}
