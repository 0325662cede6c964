//go:build lab

package lab

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"flag"
	"fmt"
	"os/exec"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

var migrationTrips = flag.Int("migration-trips", 1, "how often TestMigration moves its guest to the other daemon and back")

// fio has the disk's first 16 MiB. Each migration has the guest read one later MiB into its page cache while the last
// pass over its memory is still to come. Only the dirty log can bring those pages along.
const (
	fioMiB       = 16
	startFio     = "(" + fioVerified + " --filename=/dev/vda --rw=randwrite --bsrange=4k-64k --size=16m --verify_backlog=64 --invalidate=0 --eta=never --time_based --runtime=1h; touch /tmp/ended) & true"
	awaitFio     = `n() { awk '{print $5}' /sys/block/vda/stat; }; goal=$(($(n) + 150)); until [ $(n) -ge $goal ] || [ -e /tmp/ended ]; do usleep 50000; done; [ ! -e /tmp/ended ]`
	readMiB      = "dd if=/dev/vda bs=1M count=1 skip=%d 2>/dev/null"
	brokenAnswer = 15 * time.Second
)

func TestMigration(t *testing.T) {
	moves := 2 * *migrationTrips
	target := rig.StartTargetOf(t, uint64(fioMiB+moves+2)<<20)
	var daemons [2]*rig.Daemon
	var devices [2]*npidv1.Device
	for i := range daemons {
		daemons[i] = rig.StartDaemon(t, rig.Options{Supervised: true, Config: loopbackFence})
		devices[i] = daemons[i].CreateVirtio(t, 0, rig.Volume(target.VolumeIDs[0], target.Address))
	}
	t.Cleanup(func() {
		for _, daemon := range daemons {
			if problems := daemon.Problems(t); problems != "" {
				t.Log(problems)
			}
		}
	})
	outside := openDisk(t, rig.StartDaemon(t, rig.Options{}).CreateVirtio(t, 0, rig.Volume(target.VolumeIDs[0], target.Address)))
	samples := make([]byte, (moves+1)<<20)
	_, _ = rand.Read(samples) // It never fails.
	must(t, outside.WriteAt(t.Context(), samples, fioMiB<<20))
	cues := mailbox{t, outside, int64(fioMiB+moves+1) << 20}
	read := func(move int) string { return fmt.Sprintf(readMiB, fioMiB+move) }
	check := func(move int) string {
		return fmt.Sprintf("%s | sha256sum | grep -q %x", read(move), sha256.Sum256(samples[move<<20:][:1<<20]))
	}
	image := rig.Folder(t)
	rig.Output(t, exec.Command("bin/initrd-fio", image))
	incoming := func(socket string) *migrant {
		return startMigrant(t, image, append(virtioDevice(devices[0], socket), "-incoming", "defer")...)
	}

	guest := startMigrant(t, image, virtioDevice(devices[0], devices[0].GetPath())...)
	if !guest.succeeds(bootTimeout) {
		t.Fatal("the guest did not boot")
	}
	guest.run("exec 4</dev/vda; " + startFio) // The page cache lasts while the disk is open.
	guest.run(awaitFio)

	abandoned := incoming(devices[1].GetPath())
	guest.cancelAtSwitchover(abandoned)
	abandoned.stop()
	guest.run(awaitFio)

	for move := range moves {
		socket := devices[(move+1)%2].GetPath()
		if move == moves-1 {
			socket = withoutLogging(t, socket)
		}
		cue := cues.arm(guest, move, read(move))
		guest = guest.migrate(incoming(socket), func() {
			if cue(); move%3 == 0 {
				daemons[move%2].Crash(t)
			}
		})
		guest.run(check(move))
		guest.run(awaitFio)
	}

	guest = guest.migrate(incoming(devices[1].GetPath()), cues.arm(guest, moves, read(moves)))
	if guest.try(brokenAnswer, check(moves)) {
		t.Error("the guest has the right data after a migration without the dirty log, so this test proves nothing")
	}
}

func openDisk(t *testing.T, device *npidv1.Device) *host.Disk {
	t.Helper()
	controller, err := host.Open(rig.Context(t), device.GetPath(), host.Options{})
	must(t, err)
	t.Cleanup(controller.Abandon)
	disk, err := controller.OpenDisk(rig.Context(t), 0)
	must(t, err)
	return disk
}

// mailbox is a block of the guest's disk. It stands in for the serial port, which can fall silent during a migration.
type mailbox struct {
	t      *testing.T
	disk   *host.Disk
	offset int64
}

// arm returns a function that has the guest run a command, and waits until it has.
func (b mailbox) arm(guest *migrant, number int, command string) (cue func()) {
	const blockBytes = 4096
	begin, done, block := fmt.Sprintf("begin%d:", number), fmt.Sprintf("done%d:", number), b.offset/blockBytes
	guest.run(fmt.Sprintf("(until dd if=/dev/vda iflag=direct bs=4k count=1 skip=%d | grep -q %s; do usleep 200000; done; "+
		"%s && echo %s | dd of=/dev/vda oflag=direct conv=sync bs=4k seek=%[1]d) >/dev/null 2>&1 & true", block, begin, command, done))
	return func() {
		text := make([]byte, blockBytes)
		copy(text, begin+"\n")
		must(b.t, b.disk.WriteAt(b.t.Context(), text, b.offset))
		rig.Eventually(b.t, "the guest to read its sample", func() bool {
			must(b.t, b.disk.ReadAt(b.t.Context(), text, b.offset))
			return bytes.HasPrefix(text, []byte(done))
		})
	}
}

func (m *migrant) beginMigration(to *migrant, downtimeMS int, pause bool) {
	uri := object{"uri": "unix:" + to.path("incoming")}
	to.execute("migrate-incoming", uri)
	m.execute("migrate-set-capabilities", object{"capabilities": []object{{"capability": "pause-before-switchover", "state": pause}}})
	m.execute("migrate-set-parameters", object{"downtime-limit": downtimeMS, "max-bandwidth": 1 << 30})
	m.execute("migrate", uri)
}

const anyDowntimeMS = 100_000

// cancelAtSwitchover gives up when the guest and its disk have stopped already.
func (m *migrant) cancelAtSwitchover(to *migrant) {
	m.beginMigration(to, anyDowntimeMS, true)
	m.awaitStatus("pre-switchover")
	m.execute("migrate_cancel", object{})
	m.awaitStatus("cancelled")
}

// migrate calls meanwhile when all of the guest's memory has been sent once, and the guest still runs.
func (m *migrant) migrate(to *migrant, meanwhile func()) *migrant {
	m.beginMigration(to, 0, false)
	m.awaitMigration("a second pass", func(state object) bool {
		ram, _ := state["ram"].(object)
		passes, _ := ram["dirty-sync-count"].(float64)
		return passes >= 2
	})
	m.execute("migrate-set-parameters", object{"max-bandwidth": 1 << 20}) // which leaves the CPU to the guest
	meanwhile()
	m.execute("migrate-set-parameters", object{"downtime-limit": anyDowntimeMS, "max-bandwidth": 1 << 30})
	m.t.Logf("the guest was paused for %v ms", m.awaitStatus("completed")["downtime"])
	to.awaitStatus("completed")
	m.stop()
	return to
}
