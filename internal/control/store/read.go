package store

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"runtime/debug"
	"strconv"

	"github.com/google/uuid"
	"go.etcd.io/bbolt"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// digest is the XOR of every record's hash, so a commit updates it without reading the rest.
type digest [sha256.Size]byte

// toggle adds a record to the digest, or takes it out again.
func (d *digest) toggle(bucket string, key, value []byte) {
	if value != nil {
		hash := sha256.Sum256(bytes.Join([][]byte{[]byte(bucket), key, value}, []byte{0}))
		subtle.XORBytes(d[:], d[:], hash[:])
	}
}

func damaged(detail any) error {
	return fmt.Errorf("%w (%v); restore it from a backup, or move it away to start empty", ErrDamaged, detail)
}

// read checks and loads the whole file, without opening it for writing.
func read(path string) (state *State, err error) {
	if err := checkHeaders(path); err != nil {
		return nil, err
	}
	// bbolt trusts its pages, and panics or faults on bad ones.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			state, err = nil, damaged(p)
		}
	}()
	db, err := bbolt.Open(path, 0, &bbolt.Options{ReadOnly: true, PreLoadFreelist: true, Timeout: lockWait})
	if err != nil {
		return nil, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		if state, err = load(tx); err != nil {
			return err
		}
		return checkPages(tx)
	})
	return state, err
}

// checkHeaders verifies both of bbolt's meta pages. With one of them bad, bbolt
// would use the other without a word, and might forget the last commit. A crash
// cannot tear one, since it lies within a sector.
func checkHeaders(path string) error {
	const start, pageBytesAt, pagesAt, checksumAt = 16, 8, 40, 56
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	var pageBytes uint64
	for page := range uint64(2) {
		var meta [checksumAt + 8]byte
		if _, err := file.ReadAt(meta[:], int64(page*pageBytes+start)); err != nil {
			return damaged(fmt.Sprintf("header %d: %v", page, err))
		}
		hash := fnv.New64a()
		hash.Write(meta[:checksumAt])
		if hash.Sum64() != binary.NativeEndian.Uint64(meta[checksumAt:]) {
			return damaged(fmt.Sprintf("header %d has a bad checksum", page))
		}
		pageBytes = uint64(binary.NativeEndian.Uint32(meta[pageBytesAt:]))
		if binary.NativeEndian.Uint64(meta[pagesAt:])*pageBytes > uint64(info.Size()) {
			return damaged("it is cut short")
		}
	}
	return nil
}

// checkPages finds pages that are both in use and listed as free, which a later commit would overwrite.
func checkPages(tx *bbolt.Tx) (first error) {
	// Check would follow a wild page count for minutes, so those are bounded first.
	pages := int(tx.Size()) / tx.DB().Info().PageSize
	for id := 2; id < pages; id++ {
		page, err := tx.Page(id)
		if err != nil {
			return damaged(err)
		}
		if page.Type != "free" {
			if id += page.OverflowCount; id >= pages {
				return damaged("a page runs past its end")
			}
		}
	}
	for err := range tx.Check() {
		if first == nil {
			first = damaged(err)
		}
	}
	return first
}

func load(tx *bbolt.Tx) (*State, error) {
	meta := tx.Bucket([]byte(metaBucket))
	if meta == nil {
		return nil, damaged("it has no format version")
	}
	switch version, err := strconv.Atoi(string(meta.Get([]byte(formatKey)))); {
	case err != nil || version < 1:
		return nil, damaged("it has no format version")
	case version > FormatVersion:
		return nil, fmt.Errorf("%w (format %d, and this one reads up to %d); run that release, or restore an older backup",
			ErrNewer, version, FormatVersion)
	}

	var (
		state State
		sum   digest
		err   error
	)
	state.serial = meta.Sequence()
	hostID := meta.Get([]byte(hostKey))
	sum.toggle(metaBucket, []byte(hostKey), hostID)
	if state.HostID, err = uuid.ParseBytes(hostID); err != nil {
		return nil, damaged("its host id is unreadable")
	}
	err = errors.Join(
		each(tx, devicesBucket, &sum, func(value []byte) error {
			d := Device{Spec: new(npidv1.DeviceSpec)}
			err := decode(value, &d, d.Spec)
			state.Devices = append(state.Devices, d)
			return err
		}),
		each(tx, volumesBucket, &sum, func(value []byte) error {
			v := Volume{Spec: new(npidv1.VolumeSpec)}
			err := decode(value, &v, v.Spec)
			state.Volumes = append(state.Volumes, v)
			return err
		}))
	if err != nil {
		return nil, damaged(err)
	}
	if !bytes.Equal(sum[:], meta.Get([]byte(digestKey))) {
		return nil, damaged("its records do not match their digest")
	}
	return &state, state.loadObjects(tx)
}

func each(tx *bbolt.Tx, name string, sum *digest, visit func(value []byte) error) error {
	bucket := tx.Bucket([]byte(name))
	if bucket == nil {
		return fmt.Errorf("its %s are missing", name)
	}
	return bucket.ForEach(func(key, value []byte) error {
		if int64(len(key)+len(value)) > tx.Size() {
			return fmt.Errorf("one of its %s is longer than the file", name)
		}
		sum.toggle(name, key, value)
		if err := visit(value); err != nil {
			return fmt.Errorf("record %.64q: %w", key, err)
		}
		return nil
	})
}
