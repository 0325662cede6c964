package demo

import (
	"bytes"
	"cmp"
	"context"
	"crypto/aes"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"golang.org/x/crypto/xts"

	"github.com/npid-project/npid/internal/control/qmp"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
)

// loadRange is the part of the volume that the loads use.
var loadRange = workload.Range{Offset: 16 << 20, Length: 16 << 20}

func (d *demo) verify(ctx context.Context, drive *host.Controller) error {
	stats, err := workload.Verify(ctx, drive, workload.VerifyOptions{Range: loadRange, Duration: d.LoadTime})
	if err != nil {
		return err
	}
	d.step("Verify", "%d reads and writes of random sizes: all %d blocks read were right", stats.Reads+stats.Writes, stats.BlocksChecked)
	return nil
}

// showBlock holds the stored block against another implementation of the cipher.
func (d *demo) showBlock(ctx context.Context, disk *host.Disk) error {
	const lba, text = 1000, "The target never sees this text."
	written, read := make([]byte, blockBytes), make([]byte, blockBytes)
	copy(written, text)
	if err := disk.WriteAt(ctx, written, lba*blockBytes); err != nil {
		return err
	}
	if err := disk.ReadAt(ctx, read, lba*blockBytes); err != nil {
		return err
	}
	stored := d.target.Stored(1, lba*blockBytes, blockBytes)
	d.say("\nBlock %d as the host sees it:", lba)
	d.dump(read[:len(text)])
	d.say("and as the target stores it:")
	d.dump(stored[:len(text)])

	cipher, err := xts.NewCipher(aes.NewCipher, d.key[:])
	if err != nil {
		return err
	}
	cipher.Decrypt(stored, stored, lba)
	if !bytes.Equal(read, written) || !bytes.Equal(stored, written) {
		return errors.New("the block is not what was written")
	}
	return nil
}

func (d *demo) dump(data []byte) {
	for line := range slices.Chunk(data, 16) {
		text := bytes.Clone(line)
		for i, c := range text {
			if c < ' ' || c > '~' {
				text[i] = '.'
			}
		}
		d.say("  % x  |%s|", line, text)
	}
}

var loads = []struct {
	name string
	workload.PerfOptions
}{
	{"4 KiB random read", workload.PerfOptions{Depth: 1}},
	{"4 KiB random read", workload.PerfOptions{Depth: 128}},
	{"4 KiB random write", workload.PerfOptions{Depth: 128, WritePercent: 100}},
	{"128 KiB read", workload.PerfOptions{Depth: 16, IOBytes: 128 << 10, Sequential: true}},
	{"128 KiB write", workload.PerfOptions{Depth: 16, IOBytes: 128 << 10, Sequential: true, WritePercent: 100}},
}

func (d *demo) measure(ctx context.Context, drive *host.Controller, disk *host.Disk) error {
	// A block that was never written needs no decrypting, and would flatter the reads.
	if err := disk.WriteAt(ctx, bytes.Repeat([]byte{1}, int(loadRange.Length)), loadRange.Offset); err != nil {
		return fmt.Errorf("fill the volume: %w", err)
	}
	const row = "%-19s %5v %9v %7v %9v %9v"
	d.say("\n"+row, "Load", "Depth", "IOPS", "MiB/s", "Median", "99%")
	for _, load := range loads {
		load.Range, load.Warmup, load.Duration = loadRange, d.LoadTime/10, d.LoadTime
		r, err := workload.Perf(ctx, drive, load.PerfOptions)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return fmt.Errorf("%s: %w", load.name, err)
		}
		d.say(row, load.name, load.Depth, int(r.IOPS), int(r.BytesPerSecond)>>20, micros(r.Latency.P50), micros(r.Latency.P99))
	}
	d.say("Host, npid and target shared this machine's %d CPUs, with digests on.", runtime.NumCPU())
	return nil
}

func micros(d time.Duration) string { return fmt.Sprintf("%d µs", d.Microseconds()) }

func (d *demo) suggest() {
	d.say(`
Still running. In another terminal (from a checkout, first `+"`go install ./cmd/...`"+`):

  export NPID_ADDRESS=%[1]s
  npictl status
  npictl top
  curl http://%[3]s/metrics

Drive it from user space:

  npihost perf %[2]s

or give it to a VM (QEMU 10.1 or later; add your own boot disk):

  qemu-system-x86_64 -accel kvm -m 1G -machine q35,memory-backend=ram \
    -object memory-backend-memfd,id=ram,size=1G,share=on \
    -device %[4]s

Ctrl-C stops the demo and discards the volume.`, d.daemon.GRPCAddress(), d.device.GetPath(), d.daemon.MetricsAddress(),
		qmp.NewDrive(d.device.GetPath()).ShellWord())
}
