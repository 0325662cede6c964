package npi

import (
	"sync/atomic"
	"testing"

	"github.com/npid-project/npid/nvme"
)

func TestOnlyFirmwareWaitsForItsBootVolume(t *testing.T) {
	r := newRig(t)
	var ready atomic.Bool
	var asked atomic.Int32
	r.f.config.BootVolumeReady = func() bool {
		asked.Add(1)
		return ready.Load()
	}
	enable := func(msix uint16) uint32 {
		r.write(nvme.RegCC, 0)
		r.writeConfig(configMSIXControl, msix)
		r.write(nvme.RegCC, nvme.CCEnable|nvme.CCEntrySizes)
		return r.read(nvme.RegCSTS)
	}
	equal(t, "CSTS for firmware", enable(0), 0)
	equal(t, "CSTS for an operating system", enable(msixEnable), nvme.CSTSReady)
	enable(0)
	r.until("the volume to be asked about", func() bool { return asked.Load() > 2 })
	equal(t, "CSTS while the volume is not ready", r.read(nvme.RegCSTS), 0)
	ready.Store(true)
	r.until("CSTS.RDY", func() bool { return r.read(nvme.RegCSTS) == nvme.CSTSReady })
}
