package windowfile

import (
	"testing"
	"time"
	"unsafe"
)

// These are the manual's numbers. A change to any needs a new Version.
func TestLayoutOfVersion1(t *testing.T) {
	var c Control
	for name, at := range map[string][2]uintptr{
		"version":        {Version, 1},
		"Header.Version": {unsafe.Offsetof(c.Header.Version), 0x08},
		"State":          {unsafe.Offsetof(c.Header.State), 0x0c},
		"MemoryBytes":    {unsafe.Offsetof(c.Header.MemoryBytes), 0x10},
		"BellInode":      {unsafe.Offsetof(c.Header.BellInode), 0x18},
		"Vectors":        {unsafe.Offsetof(c.Header.Vectors), 0x20},
		"Request":        {unsafe.Offsetof(c.Request), 0x40},
		"Request.Value":  {unsafe.Offsetof(c.Request.Value), 0x10},
		"Done":           {unsafe.Offsetof(c.Done), 0x80},
		"Registers":      {unsafe.Offsetof(c.Registers), 0x1000},
		"Doorbells":      {unsafe.Offsetof(c.Doorbells), 0x2000},
		"EventIndexes":   {unsafe.Offsetof(c.EventIndexes), 0x3000},
		"Interrupts":     {unsafe.Offsetof(c.Interrupts), 0x4000},
		"end":            {unsafe.Sizeof(c), 0x8000},
	} {
		if at[0] != at[1] {
			t.Errorf("%s is %#x, want %#x", name, at[0], at[1])
		}
	}
}

func TestNoWakeUpIsLost(t *testing.T) {
	const rounds, patience = 2000, time.Minute
	var ping, pong Signal
	await := func(s *Signal, seen uint32) {
		start := time.Now()
		for s.Await(seen, patience) == seen { //nolint:revive // A signal may end the wait early.
		}
		if time.Since(start) >= patience {
			t.Error("a wake-up was lost")
		}
	}
	go func() {
		for i := range uint32(rounds) {
			await(&ping, i)
			pong.Count.Add(1)
			pong.Wake()
		}
	}()
	for i := range uint32(rounds) {
		ping.Count.Add(1)
		ping.Wake()
		await(&pong, i)
	}
}
