package store

import (
	"bytes"
	"encoding/base64"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/dirlock"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var writeFixture = flag.Bool("write-fixture", false, "write testdata for the present format; never for an earlier one")

const volumeID = "6f1c0a52-3b7e-4d19-9a44-0c5e8d2b7f31"

var (
	secrets = Secrets{Key: strings.Repeat("a1", 32), Key2: strings.Repeat("b2", 32), HostSecret: "host", ControllerSecret: "controller", TLSKey: "tls"}
	device  = Device{
		Name: "pf1vf2", NQN: "nqn.2014-08.org.nvmexpress:uuid:0d9f3a60-55c1-4b0e-8f27-93a6e1c4b7d2", Serial: "0D9F3A6055C14B0E8F27",
		Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: &npidv1.PcieSpec{
			PhysicalId: 1, VirtualId: 2, Transport: npidv1.Transport_TRANSPORT_VFIO_USER, MaxQueues: 8, Doorbells: npidv1.Doorbells_DOORBELLS_AUTO,
		}}},
		Limits: Limits{1, 2, 3, 4, 5, 6},
	}
	volume = Volume{
		Spec: &npidv1.VolumeSpec{
			Id:         volumeID,
			Connection: &npidv1.Connection{Discovery: []string{"192.0.2.1:8009"}, Hostnqn: "nqn.2026-01.example:host", DataDigest: proto.Bool(false)},
			Encryption: &npidv1.Encryption{Layout: npidv1.TweakLayout_TWEAK_LAYOUT_SPDK_SOFTWARE, KeyStorage: npidv1.KeyStorage_KEY_STORAGE_WRAPPED},
			ReadOnly:   true,
		},
		Device: "pf1vf2", NSID: 3, KeyBits: 256, KeyCheck: "check", Detaching: true, Limits: Limits{TotalIOPS: 7000},
		Remote: remote.Identity{
			SubNQN: "nqn.2026-01.example:disks", NGUID: [16]byte{1}, UUID: [16]byte{2}, EUI64: [8]byte{3}, BlockBytes: 4096, NSID: 9, Blocks: 1 << 33,
			ReadOnly: true, WriteCache: true, WriteZeroes: true, Deallocate: true, FenceTime: 15 * time.Second,
			Discovered: []remote.Endpoint{{Address: "192.0.2.1:4420", Interface: "data0", Source: "192.0.2.2"}},
		},
	}
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contentOf(t testing.TB, path ...string) []byte {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return content
}

// filled returns a closed folder that holds the sample device and volume.
func filled(t testing.TB, keys Keys) string {
	t.Helper()
	dir := t.TempDir()
	s, _, err := Open(dir, keys)
	must(t, err)
	v := volume
	v.Sealed = s.Seal(volumeID, secrets)
	must(t, s.Commit(PutDevice(device), PutDevice(Device{Name: "gone", Spec: device.Spec})))
	must(t, s.Commit(PutVolume(v), DeleteDevice("gone"), DeleteVolume("never there")))
	must(t, s.Close())
	return dir
}

// openSample opens dir, and fails the test if that works but gives anything except the samples.
func openSample(t testing.TB, dir string, keys Keys) error {
	t.Helper()
	s, state, err := Open(dir, keys)
	if err != nil {
		return err
	}
	defer s.Close()
	if len(state.Devices) != 1 || len(state.Volumes) != 1 {
		t.Fatalf("read %d devices and %d volumes", len(state.Devices), len(state.Volumes))
	}
	got := state.Volumes[0]
	opened, err := s.Unseal(volumeID, got.Sealed)
	got.Sealed = nil
	if !bytes.Equal(PutDevice(state.Devices[0]).value, PutDevice(device).value) || !bytes.Equal(PutVolume(got).value, PutVolume(volume).value) {
		t.Fatalf("read %+v", state)
	}
	if err == nil && opened != secrets {
		t.Fatal("the secrets changed")
	}
	return err
}

func TestEveryFormatOpens(t *testing.T) {
	if *writeFixture {
		must(t, os.CopyFS(fmt.Sprint("testdata/format", FormatVersion), os.DirFS(filled(t, Keys{}))))
	}
	must(t, openSample(t, filled(t, Keys{}), Keys{}))
	for version := 1; version <= FormatVersion; version++ {
		dir := t.TempDir()
		must(t, os.CopyFS(dir, os.DirFS(fmt.Sprint("testdata/format", version))))
		must(t, openSample(t, dir, Keys{}))
	}
}

func TestKeysAreWrappedAndPrivate(t *testing.T) {
	dir := filled(t, Keys{})
	content := contentOf(t, dir, FileName)
	for _, form := range []string{secrets.Key[:16], strings.Repeat("\xa1", 8), "controller"} {
		if bytes.Contains(content, []byte(form)) {
			t.Errorf("the file holds %q", form)
		}
	}
	for _, name := range []string{FileName, MasterKeyName} {
		if info, err := os.Stat(filepath.Join(dir, name)); err != nil || info.Mode() != 0o600 {
			t.Errorf("%s: %v, %v", name, info.Mode(), err)
		}
	}
	s, state, err := Open(dir, Keys{})
	must(t, err)
	defer s.Close()
	if _, err := s.Unseal("another volume", state.Volumes[0].Sealed); err == nil {
		t.Error("one volume's keys opened for another")
	}
	if printed := fmt.Sprintf("%v %+v %#v", secrets, &secrets, secrets); strings.Contains(printed, "a1") {
		t.Errorf("printed %s", printed)
	}
}

func keyFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestMasterKeyForms(t *testing.T) {
	raw := strings.Repeat("\xab", 32)
	dir := filled(t, Keys{File: keyFile(t, raw)})
	for _, form := range []string{strings.Repeat("ab", 32), "\ufeff" + strings.Repeat("AB", 32) + "\r\n", base64.StdEncoding.EncodeToString([]byte(raw)) + "\n"} {
		must(t, openSample(t, dir, Keys{File: keyFile(t, form)}))
	}
	for _, bad := range []string{"", "password", strings.Repeat("ab", 16), strings.Repeat("ab", 33)} {
		if CheckMasterKey(keyFile(t, bad)) == nil {
			t.Errorf("%q passed as a master key", bad)
		}
	}
}

func TestChangingTheMasterKey(t *testing.T) {
	first, second := keyFile(t, strings.Repeat("11", 32)), keyFile(t, strings.Repeat("22", 32))
	dir := filled(t, Keys{})
	must(t, openSample(t, dir, Keys{File: first}))
	must(t, os.Remove(filepath.Join(dir, MasterKeyName)))

	before := contentOf(t, dir, FileName)
	for _, keys := range []Keys{{File: second}, {}} {
		if _, _, err := Open(dir, keys); !errors.Is(err, ErrMasterKey) {
			t.Fatalf("with the wrong key: %v", err)
		}
	}
	if _, err := os.Stat(filepath.Join(dir, MasterKeyName)); err == nil {
		t.Error("a new master key took the missing one's place")
	}
	s, state, err := Open(dir, Keys{File: second, AllowUnreadable: true})
	must(t, err)
	if _, err := s.Unseal(volumeID, state.Volumes[0].Sealed); !errors.Is(err, ErrMasterKey) {
		t.Errorf("Unseal with the wrong key: %v", err)
	}
	must(t, s.Close())
	if !bytes.Equal(before, contentOf(t, dir, FileName)) {
		t.Error("the wrong key changed the file")
	}

	must(t, openSample(t, dir, Keys{File: second, PreviousFile: first}))
	must(t, openSample(t, dir, Keys{File: second}))
}

func TestSecondDaemonIsRefused(t *testing.T) {
	dir := t.TempDir()
	s, _, err := Open(dir, Keys{})
	must(t, err)
	defer s.Close()
	if _, _, err := Open(dir, Keys{}); !errors.Is(err, dirlock.ErrHeld) {
		t.Errorf("got %v", err)
	}
}

func TestNewerFormatIsLeftAlone(t *testing.T) {
	dir := filled(t, Keys{})
	db, err := bbolt.Open(filepath.Join(dir, FileName), 0, nil)
	must(t, err)
	must(t, db.Update(func(tx *bbolt.Tx) error {
		return tx.Bucket([]byte(metaBucket)).Put([]byte(formatKey), fmt.Append(nil, FormatVersion+1))
	}))
	must(t, db.Close())
	before := contentOf(t, dir, FileName)
	if err := openSample(t, dir, Keys{}); !errors.Is(err, ErrNewer) || !bytes.Equal(before, contentOf(t, dir, FileName)) {
		t.Errorf("got %v", err)
	}
}

// Damage to a free page is harmless. Any other must be reported, and never give another state.
func TestDamageIsReportedAndLeftAlone(t *testing.T) {
	dir := filled(t, Keys{})
	path, good := filepath.Join(dir, FileName), contentOf(t, dir, FileName)
	try := func(content []byte) (refused bool) {
		must(t, os.Remove(path))
		must(t, os.WriteFile(path, content, 0o600))
		err := openSample(t, dir, Keys{})
		if err != nil && !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNewer) {
			t.Fatalf("unclear error: %v", err)
		}
		if !bytes.Equal(content, contentOf(t, path)) {
			t.Fatal("the file was changed")
		}
		return err != nil
	}
	page := os.Getpagesize()
	for _, content := range [][]byte{{}, []byte("not a database"), good[:page], good[:3*page], make([]byte, len(good))} {
		if !try(content) {
			t.Errorf("a ruined file of %d bytes opened", len(content))
		}
	}
	random, refused := rand.New(rand.NewPCG(1, 2)), 0
	for range 2000 {
		content := bytes.Clone(good)
		// Most damage goes to the start of a page, where its structure is.
		at := random.IntN(len(good)/page)*page + random.IntN(64<<random.IntN(6))
		content[at] ^= 1 << random.IntN(8)
		if try(content) {
			refused++
		}
	}
	if refused < 100 {
		t.Errorf("only %d flipped bits were noticed", refused)
	}
}

func TestFullDiskLosesNothing(t *testing.T) {
	dir := filled(t, Keys{})
	s, _, err := Open(dir, Keys{})
	must(t, err)
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	// The limit is the whole process's, so it leaves room for the test's own log files.
	must(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 4 << 20, Max: limit.Max}))
	err = s.Commit(DeleteVolume(volumeID), PutDevice(Device{Name: "large", Spec: device.Spec, NQN: strings.Repeat("x", 8<<20)}))
	must(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &limit))
	if !errors.Is(err, ErrFull) {
		t.Errorf("got %v", err)
	}
	must(t, s.Commit(PutDevice(device)))
	must(t, s.Close())
	must(t, openSample(t, dir, Keys{}))
}

func TestWaitingCommitsShareATransaction(t *testing.T) {
	const callers = 50
	dir := t.TempDir()
	s, _, err := Open(dir, Keys{})
	must(t, err)
	transactions := func() (id int) {
		must(t, s.db.View(func(tx *bbolt.Tx) error { id = tx.ID(); return nil }))
		return id
	}
	before := transactions()

	s.committing.Lock()
	var wait sync.WaitGroup
	for i := range callers {
		wait.Go(func() {
			if err := s.Commit(PutDevice(Device{Name: fmt.Sprint(i), Spec: device.Spec})); err != nil {
				t.Error(err)
			}
		})
	}
	for gathered := false; !gathered; time.Sleep(time.Millisecond) {
		s.mu.Lock()
		gathered = s.gathering != nil && len(s.gathering.changes) == callers
		s.mu.Unlock()
	}
	s.committing.Unlock()
	wait.Wait()

	if got := transactions() - before; got != 1 {
		t.Errorf("%d transactions", got)
	}
	must(t, s.Close())
	state, err := read(filepath.Join(dir, FileName))
	must(t, err)
	if len(state.Devices) != callers {
		t.Errorf("%d devices", len(state.Devices))
	}
}
