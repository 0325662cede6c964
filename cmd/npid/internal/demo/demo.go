// Package demo runs the whole product in one process and tells what happens:
// a target in memory, the daemon, and a user-space host. They meet only through
// the sockets that separate processes would use.
//
// Run owns all three and a temporary folder, and ends them before it returns.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/npid-project/npid/internal/host"
)

// Options shapes a run.
type Options struct {
	// Keep leaves the target and the daemon running until the context ends.
	Keep bool
	// LoadTime is how long each load runs. The default makes a run of about five seconds.
	LoadTime time.Duration
}

type demo struct {
	Options
	*stack
	out io.Writer
}

// Run returns an error if any step fails or any block is wrong.
func Run(ctx context.Context, out io.Writer, options Options) (err error) {
	options.LoadTime = cmp.Or(options.LoadTime, 700*time.Millisecond)
	d := &demo{Options: options, stack: &stack{}, out: out}
	defer func() { err = errors.Join(err, d.close()) }()

	d.say("  host ── PCIe NVMe (vfio-user) ──► npid ── NVMe/TCP, encrypted ──► target\n")
	for _, step := range []func(context.Context) error{d.start, d.beHost} {
		err := step(ctx)
		if ctx.Err() != nil {
			return errors.New("interrupted")
		} else if err != nil {
			return err
		}
	}
	if !d.Keep {
		d.say("\nDone. `npid demo --keep` leaves this running, for QEMU or npictl to try.")
		return nil
	}
	d.suggest()
	<-ctx.Done()
	return nil
}

func (d *demo) say(format string, args ...any) { fmt.Fprintf(d.out, format+"\n", args...) }

func (d *demo) step(name, format string, args ...any) {
	d.say("%-8s %s", name, fmt.Sprintf(format, args...))
}

func (d *demo) start(ctx context.Context) error {
	if err := d.startTarget(); err != nil {
		return fmt.Errorf("start the target: %w", err)
	}
	d.step("Target", "%d MiB in memory, on %s", volumeBytes>>20, d.target.Address())
	if err := d.startDaemon(); err != nil {
		return fmt.Errorf("start the daemon: %w", err)
	}
	if err := d.provision(ctx); err != nil {
		return fmt.Errorf("provision the volume: %w", err)
	}
	d.step("npid", "attached it over gRPC to %s, with AES-%d-XTS (%s)", d.device.GetName(), d.volume.GetKeyBits(), d.kernel)
	return nil
}

// beHost leaves the device free again, since it serves one host at a time.
func (d *demo) beHost(ctx context.Context) (err error) {
	drive, err := host.Open(ctx, d.device.GetPath(), host.Options{})
	if err != nil {
		return fmt.Errorf("open the drive: %w", err)
	}
	defer func() { err = errors.Join(err, drive.Close(context.WithoutCancel(ctx))) }()
	disk, err := drive.OpenDisk(ctx, 0)
	if err != nil {
		return fmt.Errorf("open the namespace: %w", err)
	}
	d.step("Host", "sees a plain %d MiB NVMe drive, and holds no key", disk.Bytes()>>20)
	if err := d.verify(ctx, drive); err != nil {
		return fmt.Errorf("verify the data: %w", err)
	}
	if err := d.showBlock(ctx, disk); err != nil {
		return fmt.Errorf("show a block: %w", err)
	}
	return d.measure(ctx, drive, disk)
}
