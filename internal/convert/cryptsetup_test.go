//go:build system

package convert

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/pollertest"
)

const (
	imageDataBytes = 8 << 20
	quickKDF       = " --pbkdf pbkdf2 --pbkdf-force-iterations 1000"
	reencrypt      = "reencrypt --force-offline-reencrypt"
)

// image is a file that cryptsetup and this package both work on.
type image struct {
	*world
	path  string
	plain []byte
}

func newImage(t *testing.T) *image {
	i := &image{path: filepath.Join(t.TempDir(), "image"), plain: make([]byte, imageDataBytes)}
	i.world = &world{t: t, poller: pollertest.Start(t, 1)[0], faults: &faults{random: mathrand.New(mathrand.NewPCG(1, 1))}}
	rand.Read(i.plain)
	file, err := os.Create(i.path)
	must(t, err)
	defer file.Close()
	must(t, errors.Join(file.Truncate(headerBytes+imageDataBytes), os.WriteFile(i.path+".key", passphrase, 0o600)))
	i.volume = &target{faults: i.faults, blockBytes: 512, durable: map[int][]byte{}}
	i.volume.data, err = unix.Mmap(int(file.Fd()), 0, headerBytes+imageDataBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(i.volume.data)) })
	return i
}

func (i *image) command(arguments string) *exec.Cmd {
	return exec.Command("/sbin/cryptsetup", append(strings.Fields(arguments), "-q", "--disable-locks", "--key-file", i.path+".key", i.path)...)
}

func (i *image) cryptsetup(arguments string) {
	i.t.Helper()
	if output, err := i.command(arguments).CombinedOutput(); err != nil {
		i.t.Fatalf("cryptsetup %s: %v\n%s", arguments, err, output)
	}
}

func (i *image) open() *luks.Header {
	i.t.Helper()
	header, err := luks.Read(i.t.Context(), i.storage())
	must(i.t, err)
	i.keys, err = header.Unlock(i.t.Context(), passphrase)
	must(i.t, err)
	i.layout = header.Layout()
	return header
}

func (i *image) data() Storage { return Storage{Device: i.device(i.keys.Key), Poller: i.poller} }

func (i *image) checkData() {
	i.t.Helper()
	i.open()
	got := make([]byte, len(i.plain))
	must(i.t, i.data().Read(i.t.Context(), 0, got))
	if i.keys.Next != nil || !bytes.Equal(got, i.plain) {
		i.t.Fatal("the data differs, or the re-encryption has not ended")
	}
}

// rekey goes on to the end, or to the first error.
func (i *image) rekey() error {
	device := i.device(i.keys.Key)
	disk := bdev.NewDisk(device, bdev.DiskOptions{})
	defer disk.Close()
	task, err := NewRekey(i.t.Context(), disk, device, i.storage(), i.keys, true)
	for complete := false; !complete && err == nil; {
		_, complete, err = task.Step(i.t.Context(), maxZoneBytes*3/4)
	}
	return err
}

func (i *image) progress() luks.Progress {
	header, err := luks.Read(i.t.Context(), i.storage())
	must(i.t, err)
	progress, _ := header.Rekeying()
	return progress
}

func bothSectorSizes(t *testing.T, test func(i *image, sectorBytes int)) {
	for _, size := range []int{512, 4096} {
		t.Run(fmt.Sprint(size), func(t *testing.T) { test(newImage(t), size) })
	}
}

func TestOpensWhatCryptsetupEncrypted(t *testing.T) {
	bothSectorSizes(t, func(i *image, sectorBytes int) {
		copy(i.volume.data, i.plain)
		i.cryptsetup(fmt.Sprint(reencrypt, " --encrypt --reduce-device-size 16M --pbkdf argon2id --pbkdf-memory 64 --pbkdf-force-iterations 4 --sector-size ", sectorBytes))
		i.checkData()
	})
}

func TestCryptsetupAgreesOnPassphrases(t *testing.T) {
	i := newImage(t)
	i.cryptsetup("luksFormat --key-size 256 --hash sha512 --pbkdf argon2i --pbkdf-memory 64 --pbkdf-force-iterations 4")
	i.cryptsetup("token add --key-description other --key-slot 0")
	header, added := i.open(), []byte("added\n")
	must(t, errors.Join(header.AddPassphrase(t.Context(), passphrase, added, luks.Guessable), header.RemovePassphrase(t.Context(), passphrase)))
	if i.command("open --test-passphrase").Run() == nil {
		t.Error("the removed passphrase opens the volume")
	}
	must(t, os.WriteFile(i.path+".key", added, 0o600))
	i.cryptsetup("open --test-passphrase")
	i.cryptsetup("token export --token-id 0")
}

func TestCryptsetupFinishesOurRekey(t *testing.T) {
	bothSectorSizes(t, func(i *image, sectorBytes int) {
		t := i.t
		i.volume.blockBytes = sectorBytes // cryptsetup cannot mend a torn sector.
		_, _, err := luks.Format(t.Context(), i.storage(), passphrase, sectorBytes, luks.Random)
		must(t, err)
		i.open()
		must(t, i.data().Write(t.Context(), 0, i.plain))
		// The requests are in the first and the last hot zone, and between two. Zero lets the rekey end.
		for _, request := range []int{45, 140, 70, 0} {
			i.keys.Next = luks.NewKey()
			i.beginRekey()
			i.poller.Call(func() { i.faults.untilKill = request })
			if err := i.rekey(); (err == nil) != (request == 0) {
				t.Fatalf("a kill at request %d gave %v", request, err)
			}
			i.poller.Call(func() { *i.faults = faults{random: i.faults.random} })
			t.Logf("killed at %+v", i.progress())
			if i.progress().Hot > 0 {
				i.cryptsetup("repair")
			}
			i.cryptsetup(reencrypt + quickKDF) // It resumes a rekey, or else does a whole one of its own.
			i.checkData()
		}
	})
}

func TestAWrittenZoneCanDoWithoutItsChecksums(t *testing.T) {
	for name, finish := range map[string]func(*image){
		"npid":       func(i *image) { must(i.t, i.rekey()) },
		"cryptsetup": func(i *image) { i.cryptsetup("repair"); i.cryptsetup(reencrypt + quickKDF) },
	} {
		t.Run(name, func(t *testing.T) {
			i, ctx := newImage(t), t.Context()
			_, _, err := luks.Format(ctx, i.storage(), passphrase, 512, luks.Random)
			must(t, err)
			i.open()
			must(t, i.data().Write(ctx, 0, i.plain))
			i.keys.Next = luks.NewKey()
			i.beginRekey()
			device := i.device(i.keys.Key)
			disk := bdev.NewDisk(device, bdev.DiskOptions{})
			defer disk.Close()
			r, err := NewRekey(ctx, disk, device, i.storage(), i.keys, false)
			must(t, err)
			_, err = r.recover(ctx, minZoneBytes)
			first, firstErr := r.readZone(ctx, 0, minZoneBytes, new([]byte), r.header.Checksummer())
			second, secondErr := r.readZone(ctx, minZoneBytes, minZoneBytes, new([]byte), r.header.Checksummer())
			must(t, errors.Join(err, firstErr, secondErr, r.writeZone(ctx, first)))
			i.poller.Call(func() { i.faults.untilKill = 2 }) // after the second zone's checksums
			if err := r.writeZone(ctx, second); err == nil {
				t.Fatal("there was no kill")
			}
			i.poller.Call(func() { *i.faults = faults{random: i.faults.random} })
			if p := i.progress(); p != (luks.Progress{Hot: minZoneBytes}) {
				t.Fatalf("killed at %+v", p)
			}
			finish(i)
			i.checkData()
		})
	}
}

func TestFinishesCryptsetupsRekey(t *testing.T) {
	bothSectorSizes(t, func(i *image, sectorBytes int) {
		t := i.t
		i.cryptsetup(fmt.Sprint("luksFormat --sector-size ", sectorBytes, quickKDF))
		i.open()
		must(t, i.data().Write(t.Context(), 0, i.plain))
		for !i.killInHotZone() {
			t.Log("cryptsetup ended before it was caught")
		}
		i.open()
		must(t, i.rekey())
		i.checkData()
		i.cryptsetup("open --test-passphrase")
	})
}

func (i *image) killInHotZone() (caught bool) {
	cmd := i.command(reencrypt + " --hotzone-size 128K" + quickKDF)
	must(i.t, cmd.Start())
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	for len(ended) == 0 {
		time.Sleep(time.Millisecond)
		_ = cmd.Process.Signal(syscall.SIGSTOP) // It may have ended.
		signal := syscall.SIGCONT
		if header, err := luks.Read(i.t.Context(), i.storage()); err == nil {
			if p, _ := header.Rekeying(); p.Done > 0 && p.Hot > 0 {
				signal = syscall.SIGKILL
			}
		}
		_ = cmd.Process.Signal(signal)
	}
	if err := <-ended; cmd.ProcessState.Exited() {
		must(i.t, err)
		return false
	}
	i.t.Logf("killed at %+v", i.progress())
	return true
}
