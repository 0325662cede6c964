//go:build compat

package compat

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// driveSpec is a PCIe function with one volume.
type driveSpec struct {
	blockBytes int
	device     string // flags of "device create"
	volume     string // flags of "volume attach"
	plaintext  bool
	host       host.Options
}

// Some tweak layouts differ only where a block is longer than 512 bytes.
var driveSpecs = []driveSpec{
	{blockBytes: 4096, volume: "--layout plain64 --deallocate"},
	{blockBytes: 4096, volume: "--layout join-neg-lba --header-digest=false", device: "--transport window"},
	{blockBytes: 4096, volume: "--layout incr-512-full-lba --multipath round-robin", device: "--doorbells trapped --max-queues 4"},
	{blockBytes: 4096, volume: "--layout incr-512-upper-lba --data-digest=false", host: host.Options{Doorbells: host.DoorbellsMapped}},
	{blockBytes: 4096, volume: "--layout spdk-software --hostnqn nqn.2026-01.com.example:tenant"},
	{blockBytes: 512, volume: "--key-storage none"},
	{blockBytes: 512, plaintext: true},
}

const (
	unstoredKeyDrive = 5
	rangeBytes       = 1 << 20
)

// The target's volumes.
const (
	spareVolume = iota
	exportedVolume
	lateVolume
	firstDriveVolume
)

// drive is one of driveSpecs, as its host knows it.
type drive struct {
	driveSpec
	name, path, volumeID string
	identity             string
	// archive covers blocks that only the release writes, and load others that are in use throughout.
	archive *workload.Verifier
	load    *rig.Load
}

// provision has a release set up each kind of thing that it can store.
func provision(t *testing.T, release rig.Release) (*site, []*drive) {
	t.Helper()
	blockBytes := []int{512, 512, 512}
	for _, spec := range driveSpecs {
		blockBytes = append(blockBytes, spec.blockBytes)
	}
	s := newSite(t, release, rig.Options{Release: release, Pollers: 2, Supervised: true, Config: shortFence}, blockBytes...)
	spare, exported := s.target.VolumeIDs[spareVolume], s.target.VolumeIDs[exportedVolume]

	var drives []*drive
	for i, spec := range driveSpecs {
		d := &drive{driveSpec: spec, name: fmt.Sprintf("pf%dvf%d", i%2, i), volumeID: s.target.VolumeIDs[firstDriveVolume+i]}
		var created npidv1.Device
		s.ask(t, &created, append([]string{"device", "create", d.name}, strings.Fields(spec.device)...)...)
		d.path = created.GetPath()
		flags := strings.Fields(spec.volume)
		if !spec.plaintext {
			flags = append(flags, "--key-file", s.keyFile)
		}
		if i == 0 { // This one comes to leave NSID 1 unused, and must keep NSID 2.
			s.attach(t, spare, d.name, s.discovered()...)
		}
		if i%2 == 0 {
			s.attach(t, d.volumeID, d.name, s.discovered(flags...)...)
		} else {
			s.attach(t, d.volumeID, d.name, s.direct(flags...)...)
		}
		drives = append(drives, d)
	}
	drives[0].visit(t, func(*host.Controller) { s.npictl(t, "volume", "detach", spare) })

	const subsystem = "nqn.2026-01.com.example:exported"
	s.npictl(t, "device", "create", subsystem, "--listen", rig.FreeAddress(t), "--allow-host", "nqn.2026-01.com.example:host")
	s.attach(t, exported, subsystem, s.discovered("--read-only")...)
	s.npictl(t, "qos", "set", drives[0].name, "--total-iops", "3k", "--read-bandwidth", "200MiB", "--write-bandwidth", "100MiB")
	for _, d := range drives {
		s.npictl(t, "qos", "set", d.volumeID, "--read-iops", "2000", "--write-iops", "2500", "--total-bandwidth", "300MiB")
	}
	return s, drives
}

// visit attaches a host for the length of a call.
func (d *drive) visit(t *testing.T, use func(*host.Controller)) {
	t.Helper()
	controller, err := host.Open(rig.Context(t), d.path, d.host)
	must(t, err)
	defer controller.Abandon()
	use(controller)
	must(t, controller.Close(rig.Context(t)))
}

// identify returns what a host would recognise a disk by.
func identify(t *testing.T, c *host.Controller) string {
	t.Helper()
	ns, err := c.Namespace(rig.Context(t), 0)
	must(t, err)
	id := c.Identity()
	return fmt.Sprintf("serial %q, model %q, NQN %q, NSID %d, UUID %x, NGUID %x, %d blocks of %d",
		id.SN, id.MN, strings.TrimRight(string(id.SUBNQN[:]), "\x00"), ns.ID, ns.UUID, ns.Identity.NGUID, ns.Blocks, ns.BlockBytes)
}

func (d *drive) start(t *testing.T) {
	t.Helper()
	options := workload.VerifyOptions{Seed: 1, Depth: 16, MaxIOBytes: 32 << 10, Range: workload.Range{Length: rangeBytes}}
	archive := options
	archive.Range.Offset, archive.Commands = rangeBytes, 200
	d.archive = workload.NewVerifier(archive)
	d.visit(t, func(c *host.Controller) {
		d.identity = identify(t, c)
		must(t, d.archive.Run(rig.Context(t), c))
	})
	d.load = rig.StartLoad(t, d.path, d.host, options)
}

// checkStored has a new host find the same disk, with all that was ever written to it.
func (d *drive) checkStored(t *testing.T) {
	t.Helper()
	d.visit(t, func(c *host.Controller) {
		if got := identify(t, c); got != d.identity {
			t.Errorf("%s was: %s\nand is: %s", d.name, d.identity, got)
		}
		for _, verifier := range []*workload.Verifier{d.archive, d.load.Verifier} {
			before := verifier.Stats().BlocksChecked
			if err := verifier.Check(rig.Context(t), c); err != nil || verifier.Stats().BlocksChecked == before {
				t.Errorf("%s (%s): read back %d blocks: %v", d.name, d.volume, verifier.Stats().BlocksChecked-before, err)
			}
		}
	})
}

// unlock gives back the key that the daemon was told not to store.
func (s *site) unlock(t *testing.T, d *drive) {
	t.Helper()
	if state := s.daemon.Describe(t, d.volumeID).GetState(); state != npidv1.VolumeState_VOLUME_STATE_LOCKED {
		t.Errorf("a volume whose key is not stored came back %v", state)
	}
	s.npictl(t, "volume", "unlock", d.volumeID, "--key-file", s.keyFile)
}

func (s *site) checkInventory(t *testing.T, want []string) {
	t.Helper()
	if got := s.inventory(t); !slices.Equal(got, want) {
		t.Errorf("the release had:\n%s\nand its successor has:\n%s", strings.Join(want, "\n"), strings.Join(got, "\n"))
	}
}

// checkQuarantine attaches one more volume. For a minute it must not get the NSID that the release saw vacated.
func (s *site) checkQuarantine(t *testing.T, d *drive, began time.Time) {
	t.Helper()
	id := s.target.VolumeIDs[lateVolume]
	s.attach(t, id, d.name, s.discovered()...)
	if nsid := s.daemon.Describe(t, id).GetNsid(); nsid != 3 && time.Since(began) < time.Minute {
		t.Errorf("a new volume got NSID %d", nsid)
	}
}

// The hosts never reset a controller or send a command again, so one that is lost fails the test.
func testLiveUpgrade(t *testing.T, upgrade func(*rig.Daemon, testing.TB)) {
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		began := time.Now()
		s, drives := provision(t, release)
		for _, d := range drives {
			d.start(t)
		}
		inventory := s.inventory(t)
		// The second turn shows that what was adopted can be handed on.
		for range 2 {
			upgrade(s.daemon, t)
			for _, d := range drives {
				d.load.AwaitProgress(t)
			}
			s.checkInventory(t, inventory)
		}
		for _, d := range drives {
			d.load.Finish(t)
		}
		for _, d := range drives {
			d.checkStored(t)
		}
		s.checkQuarantine(t, drives[0], began)
	})
}

func TestUpgradeByRestart(t *testing.T) { testLiveUpgrade(t, (*rig.Daemon).Upgrade) }

func TestUpgradeByCrash(t *testing.T) { testLiveUpgrade(t, (*rig.Daemon).UpgradeByCrash) }

func TestUpgradeByColdStart(t *testing.T) {
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		began := time.Now()
		s, drives := provision(t, release)
		for _, d := range drives {
			d.start(t)
			d.load.Finish(t)
		}
		inventory := s.inventory(t)
		// The second turn reads whatever the first has migrated.
		for range 2 {
			s.daemon.UpgradeCold(t)
			s.unlock(t, drives[unstoredKeyDrive])
			s.checkInventory(t, inventory)
			for _, d := range drives {
				d.checkStored(t)
			}
		}
		s.checkQuarantine(t, drives[0], began)
	})
}
