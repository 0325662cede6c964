package bdev

import (
	"context"

	"github.com/npid-project/npid/nvme"
)

// Reservations is a way to the NVMe reservations of a disk that several hosts share. It goes around the disk's stack,
// so no cipher or limit applies. Any goroutine may use it.
type Reservations interface {
	// HostID is the host identifier under which the commands arrive.
	HostID() [16]byte
	// Capabilities is the namespace's RESCAP.
	Capabilities() uint8
	// Execute runs a reservation command, and waits for it, so no poller may call it. replayed marks one that a dead
	// predecessor may have sent. After a failure, data must not be used again.
	Execute(ctx context.Context, command nvme.Command, data []byte, replayed bool) nvme.Status
	// Notify sets what hears the type of each reservation notification. That must not block.
	Notify(func(kind uint8))
}

// Reservations is nil unless the disk is shared.
func (d *Disk) Reservations() Reservations { return d.options.Reservations }
