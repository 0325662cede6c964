package intent

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// These names are stored, so they cannot change.
const (
	folderName      = "writes"     // in the run folder
	runGeneration   = "generation" // in that folder
	stateGeneration = "stamp"      // in the state folder
	recordSuffix    = ".intent"

	oldRunGeneration = "stamp"
	oldWrittenSuffix = ".written"
	oldFencedSuffix  = ".fenced"
)

// Folder is the records of one daemon's volumes. Any goroutine but a poller may use it.
type Folder struct {
	path        string
	generations [2]string // the files in the state folder and in path
	log         *zap.Logger
	now         func() int64
	clock       uint64
	lost        bool
	deadFor     time.Duration
	digest      uint64 // of the generation

	mu         sync.Mutex
	generation []byte // for Commit to write, if it must
}

// Open finds out whether the last process's records can be trusted. uptime is the machine's, or less.
func Open(runDir, stateDir string, uptime time.Duration, log *zap.Logger) (*Folder, error) {
	f := &Folder{path: filepath.Join(runDir, folderName), log: log, now: bootTime}
	if err := os.MkdirAll(f.path, 0o700); err != nil {
		return nil, err
	}
	f.generations = [2]string{filepath.Join(stateDir, stateGeneration), filepath.Join(f.path, runGeneration)}
	if err := os.Rename(filepath.Join(f.path, oldRunGeneration), f.generations[1]); err != nil && !errors.Is(err, fs.ErrNotExist) {
		f.invalidate(err)
	}
	// Whatever cannot be read errs towards a wait.
	ofState, _ := os.ReadFile(f.generations[0])
	ofRun, _ := os.ReadFile(f.generations[1])
	bootID, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	offsets, _ := os.ReadFile("/proc/self/timens_offsets")
	clock := fnv.New64a()
	clock.Write(slices.Concat(offsets, bootID))
	f.clock, f.lost = clock.Sum64(), len(ofState) == 0 || !bytes.Equal(ofState, ofRun)

	// It takes both to prove a reboot: some containers have boot ids of their own, and clocks are stepped.
	newBootID := !bytes.HasPrefix(ofState, bootID)
	if info, err := os.Stat(f.generations[0]); err == nil && newBootID && time.Since(info.ModTime()) > uptime {
		f.deadFor = uptime
	}
	if f.lost || newBootID {
		f.generation = slices.Concat(bootID, []byte(rand.Text()))
		ofState = f.generation
	}
	digest := sha256.Sum256(ofState)
	f.digest = binary.LittleEndian.Uint64(digest[:])
	return f, nil
}

// Generation is the same as the last process's only if both had this run folder and this state folder, in one boot.
// So a copy of the state folder on another machine has another.
func (f *Folder) Generation() uint64 { return f.digest }

func bootTime() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Linux has had it since 2.6.39.
	return now.Nano()
}

// Commit lets the next process trust the records. Call it once every stored volume has been recovered.
func (f *Folder) Commit() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.generation == nil {
		return
	}
	if err := errors.Join(os.WriteFile(f.generations[0], f.generation, 0o600), os.WriteFile(f.generations[1], f.generation, 0o600)); err != nil {
		f.log.Warn("cannot record this start, so the next will hold every volume's I/O for its fence time", zap.Error(err))
	}
}

// invalidate keeps the next process from trusting any record.
func (f *Folder) invalidate(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.generation = nil
	for _, path := range f.generations {
		os.Remove(path) // Either one is enough.
	}
	f.log.Error("cannot keep write intents, so the next start will hold every volume's I/O for its fence time", zap.Error(cause))
}

// Create starts the record of a newly attached volume. id must be fit for a file's name.
func (f *Folder) Create(id string) *Record {
	return f.store(id, state{Format: format1, Clock: f.clock})
}

// Recover takes over the record that the last process left, if any. replays
// says that the volume's front end will run the writes that were in flight again.
func (f *Folder) Recover(id string, fenceTime time.Duration, replays bool) *Record {
	prefix := filepath.Join(f.path, id)
	at := restart{clock: f.clock, now: f.now(), fenceTime: int64(fenceTime), lost: f.lost, deadFor: int64(f.deadFor), replays: replays}
	var last state
	if content, err := os.ReadFile(prefix + recordSuffix); !errors.Is(err, fs.ErrNotExist) {
		if _, err := binary.Decode(content, binary.NativeEndian, &last); err != nil || last.Format != format1 {
			last, at.lost = state{}, true
		}
	}
	if exists(prefix + oldWrittenSuffix) {
		last.Writing = 1
	}
	if exists(prefix + oldFencedSuffix) {
		at.lost, at.deadFor = true, 0
	}
	record := f.store(id, mayStillLand(last, at))
	os.Remove(prefix + oldWrittenSuffix)
	os.Remove(prefix + oldFencedSuffix)
	return record
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// store cannot fail, since a full run folder must not cost a host its disk. The record is then in this process alone.
func (f *Folder) store(id string, s state) *Record {
	r := &Record{path: filepath.Join(f.path, id+recordSuffix), now: f.now}
	r.state.Store(&s)
	mapping, err := replaceAndMap(r.path, &s)
	if err != nil {
		f.invalidate(err)
		return r
	}
	r.mapping = mapping
	r.state.Store((*state)(unsafe.Pointer(&mapping[0])))
	return r
}

// replaceAndMap writes every byte first, so that no later store needs room in the file system.
func replaceAndMap(path string, s *state) ([]byte, error) {
	file, err := os.OpenFile(path+".new", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := binary.Write(file, binary.NativeEndian, s); err != nil {
		return nil, err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return nil, err
	}
	return unix.Mmap(int(file.Fd()), 0, binary.Size(s), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
}
