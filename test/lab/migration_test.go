//go:build lab

package lab

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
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
	fioMiB   = 16
	startFio = "(" + fioVerified + " --filename=/dev/vda --rw=randwrite --bsrange=4k-64k --size=16m --verify_backlog=64 --invalidate=0 --eta=never --time_based --runtime=1h; touch /tmp/ended) & true"
	awaitFio = `n() { awk '{print $5}' /sys/block/vda/stat; }; goal=$(($(n) + 150)); until [ $(n) -ge $goal ] || [ -e /tmp/ended ]; do usleep 50000; done; [ ! -e /tmp/ended ]`
	readMiB  = "dd if=/dev/vda bs=1M count=1 skip=%d 2>/dev/null"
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
	outside := rig.OpenDisk(t, rig.StartDaemon(t, rig.Options{}).CreateVirtio(t, 0, rig.Volume(target.VolumeIDs[0], target.Address)).GetPath())
	samples := make([]byte, (moves+1)<<20)
	_, _ = rand.Read(samples) // It never fails.
	must(t, outside.WriteAt(t.Context(), samples, fioMiB<<20))
	cues := mailbox{t, outside, int64(fioMiB+moves+1) << 20}
	read := func(move int) string { return fmt.Sprintf(readMiB, fioMiB+move) }
	// compare succeeds if the guest gets a whole MiB, whose hash is (=) or is not (!=) the sample's.
	compare := func(move int, operator string) string {
		return fmt.Sprintf(`%s >/tmp/sample && [ $(stat -c %%s /tmp/sample) = 1048576 ] && sum=$(sha256sum </tmp/sample) && [ "${sum%%%% *}" %s %x ]`,
			read(move), operator, sha256.Sum256(samples[move<<20:][:1<<20]))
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
		guest.run(compare(move, "="))
		guest.run(awaitFio)
	}

	guest = guest.migrate(incoming(devices[1].GetPath()), cues.arm(guest, moves, read(moves)))
	t.Log("without the dirty log the guest must now find wrong data, or this test proves nothing")
	guest.run(compare(moves, "!="))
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

// expectGuest returns the socket at which the QEMU now waits for a migration.
func (m *migrant) expectGuest() string {
	m.execute("migrate-incoming", object{"uri": "unix:" + m.path("incoming")})
	return m.path("incoming")
}

func (m *migrant) beginMigration(socket string, downtimeMS int, pause bool) {
	m.execute("migrate-set-capabilities", object{"capabilities": []object{{"capability": "pause-before-switchover", "state": pause}}})
	m.execute("migrate-set-parameters", object{"downtime-limit": downtimeMS, "max-bandwidth": 1 << 30})
	m.execute("migrate", object{"uri": "unix:" + socket})
}

const anyDowntimeMS = 100_000

// cancelAtSwitchover gives up when the guest and its disk have stopped already.
func (m *migrant) cancelAtSwitchover(to *migrant) {
	m.beginMigration(to.expectGuest(), anyDowntimeMS, true)
	m.awaitStatus("pre-switchover")
	m.execute("migrate_cancel", object{})
	m.awaitStatus("cancelled")
}

// migrate moves the guest. If meanwhile is not nil, it is called when all of the guest's memory has been sent once,
// and the guest still runs.
func (m *migrant) migrate(to *migrant, meanwhile func()) *migrant {
	if meanwhile == nil {
		m.beginMigration(to.expectGuest(), anyDowntimeMS, false)
	} else {
		release := m.stallInSecondPass(to)
		meanwhile()
		if status := m.execute("query-migrate", object{})["status"]; status != "active" {
			m.t.Fatalf("the migration did not wait for the test, and is %v", status)
		}
		m.execute("migrate-set-parameters", object{"downtime-limit": anyDowntimeMS})
		release()
	}
	m.t.Logf("the guest was paused for %v ms", m.awaitStatus("completed")["downtime"])
	to.awaitStatus("completed")
	m.stop()
	return to
}

// stallInSecondPass carries a migration's stream itself, since QEMU switches over as soon as it finds no dirty page,
// even with a downtime limit of 0. The guest must be busy, so that the second pass is more than a socket holds.
func (m *migrant) stallInSecondPass(to *migrant) (release func()) {
	listener := listenUnix(m.t, m.path("outgoing"))
	destination, err := net.Dial("unix", to.expectGuest())
	must(m.t, err)
	m.beginMigration(m.path("outgoing"), 0, false)
	source, err := listener.Accept()
	must(m.t, err)
	m.t.Cleanup(func() { _, _ = source.Close(), destination.Close() })
	deadline := time.Now().Add(bootTimeout)
	must(m.t, errors.Join(source.SetDeadline(deadline), destination.SetDeadline(deadline)))
	for passes := 0.0; passes < 2; {
		_, err := io.CopyN(destination, source, 256<<10)
		must(m.t, err)
		ram, _ := m.execute("query-migrate", object{})["ram"].(object)
		passes, _ = ram["dirty-sync-count"].(float64)
	}
	return func() { go func() { _, _ = io.Copy(destination, source) }() } // If it fails, so does the migration.
}
