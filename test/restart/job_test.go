package restart

import (
	"bytes"
	"flag"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

var jobKills = flag.Int("job-kills", 6, "how often TestKillsInRekeysAndMoves kills the daemon")

const luksHeaderBytes = 16 << 20

func mustSucceed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newLUKSSite has two volumes with room for dataBytes, and a drive with the first.
func newLUKSSite(t testing.TB, dataBytes uint64, storage npidv1.KeyStorage) (s *site, id string, device *npidv1.Device) {
	t.Helper()
	s = &site{target: rig.StartTargetSized(t, luksHeaderBytes+dataBytes, luksHeaderBytes+dataBytes)}
	s.daemon = rig.StartDaemon(t, rig.Options{Pollers: 2, Supervised: true, Config: shortFence})
	id, device = s.target.VolumeIDs[0], s.daemon.CreateDevice(t, rig.Function(0))
	spec := rig.LUKSVolume(id, s.target.Address, true)
	spec.Encryption.KeyStorage = storage
	s.daemon.Attach(t, device, spec)
	return s, id, device
}

// withDisk is one visit of a host.
func withDisk(t testing.TB, device *npidv1.Device, use func(*host.Controller, *host.Disk)) {
	t.Helper()
	controller, err := host.Open(rig.Context(t), device.GetPath(), host.Options{})
	mustSucceed(t, err)
	defer controller.Abandon()
	disk, err := controller.OpenDisk(rig.Context(t), 1)
	mustSucceed(t, err)
	use(controller, disk)
	mustSucceed(t, disk.Close(rig.Context(t)))
	mustSucceed(t, controller.Close(rig.Context(t)))
}

func fill(t testing.TB, device *npidv1.Device, size int) []byte {
	t.Helper()
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // It never fails.
	withDisk(t, device, func(_ *host.Controller, disk *host.Disk) { mustSucceed(t, disk.WriteAt(rig.Context(t), data, 0)) })
	return data
}

func expectData(t *testing.T, device *npidv1.Device, want []byte, offset int) {
	t.Helper()
	got := make([]byte, len(want)-offset)
	withDisk(t, device, func(_ *host.Controller, disk *host.Disk) {
		mustSucceed(t, disk.ReadAt(rig.Context(t), got, int64(offset)))
	})
	if !bytes.Equal(got, want[offset:]) {
		t.Fatal("the data has changed")
	}
}

// TestKillsInRekeysAndMoves rekeys a volume and moves it to and fro, while a host verifies half of it.
func TestKillsInRekeysAndMoves(t *testing.T) {
	const dataBytes = 2 << 20
	s, id, device := newLUKSSite(t, dataBytes, npidv1.KeyStorage_KEY_STORAGE_NONE)
	data := fill(t, device, dataBytes)
	load := rig.StartLoad(t, device.GetPath(), host.Options{}, workload.VerifyOptions{
		Seed: *seed, Queues: 2, Depth: 8, MaxIOBytes: 32 << 10, Range: workload.Range{Length: dataBytes / 2},
	})
	random, rate := rand.New(rand.NewPCG(*seed, 0)), new(uint64(4<<20))
	for jobs, killed := 0, 0; killed < *jobKills || jobs < 2; jobs++ {
		before := s.daemon.Describe(t, id)
		if jobs%2 == 0 {
			s.daemon.Rekey(t, id, rate)
		} else {
			s.daemon.Move(t, id, rig.LUKSVolume(s.target.VolumeIDs[(jobs/2+1)%2], s.target.Address, jobs == 1), rate)
		}
		for range min(*jobKills/2, 8) {
			time.Sleep(time.Duration(random.IntN(150)) * time.Millisecond)
			if s.daemon.Describe(t, id).GetJob() == nil {
				break
			}
			switch random.IntN(5) {
			case 0:
				s.target.Cut(t)
			case 1:
				s.daemon.Restart(t)
			}
			s.daemon.Crash(t)
			killed++
			load.AwaitProgress(t)
		}
		if after := s.daemon.AwaitJob(t, id); after.GetKeyCheck() == before.GetKeyCheck() {
			t.Fatalf("job %d left the key as it was: %v", jobs, after)
		}
		t.Logf("job %d ended after %d kills in all", jobs, killed)
	}
	load.Finish(t)
	s.daemon.UpgradeCold(t)
	expectData(t, device, data, dataBytes/2)
}

func TestJobsGoOnAfterAReboot(t *testing.T) {
	s, id, device := newLUKSSite(t, 1<<20, npidv1.KeyStorage_KEY_STORAGE_NONE)
	data, slow := fill(t, device, 1<<20), new(uint64(1))
	done := func() uint64 { return s.daemon.Describe(t, id).GetJob().GetDoneBytes() }
	reboot := func() {
		t.Helper()
		rig.Eventually(t, "the first step", func() bool { return done() > 0 })
		s.daemon.Restart(t)
		rig.Eventually(t, "the progress to outlast a restart", func() bool { return done() > 64<<10 })
		s.daemon.UpgradeCold(t)
		if v := s.daemon.Describe(t, id); v.GetState() != npidv1.VolumeState_VOLUME_STATE_LOCKED {
			t.Fatalf("a volume whose key is not stored came back as %v", v)
		}
		_, err := s.daemon.Control.UnlockVolume(rig.Context(t), &npidv1.UnlockVolumeRequest{VolumeId: id, Passphrase: rig.Passphrase})
		mustSucceed(t, err)
		expectData(t, device, data, 0)
		_, err = s.daemon.Control.UpdateJob(rig.Context(t), &npidv1.UpdateJobRequest{VolumeId: id, BytesPerSecond: new(uint64(0))})
		mustSucceed(t, err)
		s.daemon.AwaitJob(t, id)
		expectData(t, device, data, 0)
	}
	s.daemon.Rekey(t, id, slow)
	reboot()
	s.daemon.Move(t, id, rig.Volume(s.target.VolumeIDs[1], s.target.Address), slow)
	reboot()
}

// TestStoredKeyThatIsStale has another daemon rekey the volume, as after a backup was made.
func TestStoredKeyThatIsStale(t *testing.T) {
	s, id, _ := newLUKSSite(t, 1<<20, npidv1.KeyStorage_KEY_STORAGE_WRAPPED)
	other := rig.StartDaemon(t, rig.Options{})
	other.Attach(t, other.CreateDevice(t, rig.Function(0)), rig.LUKSVolume(id, s.target.Address, false))
	other.Rekey(t, id, nil)
	other.AwaitJob(t, id)
	s.daemon.UpgradeCold(t)
	rig.Eventually(t, "a warning", func() bool { return len(s.daemon.Describe(t, id).GetWarnings()) > 0 })
}

// BenchmarkRekey reports an unlimited rekey of an idle volume as a share of the sequential write
// rate, and the host's IOPS in a rekey at the default limit as a share of those without one.
func BenchmarkRekey(b *testing.B) {
	const dataBytes, seconds = 512 << 20, 3 * time.Second
	s, id, device := newLUKSSite(b, dataBytes, npidv1.KeyStorage_KEY_STORAGE_WRAPPED)
	fill(b, device, dataBytes)
	perSecond := func(options workload.PerfOptions) (commands float64) {
		withDisk(b, device, func(controller *host.Controller, _ *host.Disk) {
			options.NSID, options.Queues, options.Depth, options.Duration = 1, 1, 32, seconds
			result, err := workload.Perf(rig.Context(b), controller, options)
			mustSucceed(b, err)
			commands = result.IOPS
		})
		return commands
	}
	small := workload.PerfOptions{IOBytes: 4096, WritePercent: 30}
	var written, rekeyed, alone, beside float64
	for b.Loop() {
		written += perSecond(workload.PerfOptions{IOBytes: 128 << 10, WritePercent: 100, Sequential: true}) * (128 << 10)
		began := time.Now()
		s.daemon.Rekey(b, id, new(uint64(0)))
		s.daemon.AwaitJob(b, id)
		rekeyed += dataBytes / time.Since(began).Seconds()

		alone += perSecond(small)
		s.daemon.Rekey(b, id, nil)
		beside += perSecond(small)
		_, err := s.daemon.Control.UpdateJob(rig.Context(b), &npidv1.UpdateJobRequest{VolumeId: id, BytesPerSecond: new(uint64(0))})
		mustSucceed(b, err)
		s.daemon.AwaitJob(b, id)
	}
	b.ReportMetric(rekeyed/float64(b.N)/1e6, "rekey-MB/s")
	b.ReportMetric(rekeyed/written, "rekey/write")
	b.ReportMetric(beside/alone, "IOPS-kept")
}
