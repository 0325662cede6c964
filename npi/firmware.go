package npi

import (
	"context"
	"time"
)

// SeaBIOS and EDK2 give a command 5 s and do not try again, but they wait for CSTS.RDY as long as CAP.TO says.
const (
	bootWaitLimit    = time.Minute
	bootWaitInterval = 100 * time.Millisecond
)

// bootWait keeps firmware waiting for CSTS.RDY while its boot volume cannot serve a read.
type bootWait struct {
	cancel context.CancelFunc
	over   bool
}

// waitsForBootVolume reports whether the controller must not become ready yet, and then reconciles when it may.
// Firmware is a host that has left interrupts as they were at power-on. Other drivers do not wait.
func (f *Function) waitsForBootVolume() bool {
	if f.config.BootVolumeReady == nil || f.host.AlwaysBusMaster || f.host.Doorbells != nil ||
		f.usesMessages() || f.configWord(configCommand)&commandNoINTx != 0 {
		return false
	}
	if f.boot != nil {
		return !f.boot.over
	}
	ctx, cancel := context.WithTimeout(context.Background(), bootWaitLimit)
	wait := &bootWait{cancel: cancel}
	f.boot = wait
	f.bootWaits.Go(func() {
		defer cancel()
		for ctx.Err() == nil && !f.config.BootVolumeReady() {
			select {
			case <-ctx.Done():
			case <-time.After(bootWaitInterval):
			}
		}
		f.config.Home.Post(func() {
			if wait.over = true; f.boot == wait {
				f.reconcile()
			}
		})
	})
	return true
}

func (f *Function) endBootWait() {
	if f.boot != nil {
		f.boot.cancel()
		f.boot = nil
	}
}
