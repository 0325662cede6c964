package model

import (
	"encoding/json"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// A data key that may not go on a disk is left with the keeper of descriptors,
// in a sealed file in memory. So it lasts as long as the hosts' attachments do.

func (v *volume) cachedKeyName() string { return "key." + v.id.String() }

// cacheKey does nothing for a volume whose key is stored.
func (m *Model) cacheKey(v *volume, secrets store.Secrets) error {
	if v.record.Spec.Encryption.GetKeyStorage() != npidv1.KeyStorage_KEY_STORAGE_NONE || m.parts.Descriptors == handover.None {
		return nil
	}
	text, _ := json.Marshal(store.Secrets{Key: secrets.Key, Key2: secrets.Key2}) // Strings always marshal.
	defer clear(text)
	if err := putSealed(m.parts.Descriptors, v.cachedKeyName(), text); err != nil {
		return Errorf(Exhausted, "keep the key of volume %s for a restart: %v", v.id, err)
	}
	return nil
}

func putSealed(descriptors handover.Store, name string, content []byte) error {
	fd, err := unix.MemfdCreate("npid-key", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	if _, err := file.Write(content); err != nil {
		return err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL); err != nil {
		return err
	}
	return descriptors.Put(name, fd)
}

// inheritKey adds the key that a predecessor cached to secrets, and reports whether there was one.
func (m *Model) inheritKey(v *volume, secrets *store.Secrets) bool {
	fd, ok := m.parts.Descriptors.Take(v.cachedKeyName())
	if !ok {
		return false
	}
	file := os.NewFile(uintptr(fd), v.cachedKeyName())
	defer file.Close()
	text, err := io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64)) // Every process shares the file's own offset.
	defer clear(text)
	return err == nil && json.Unmarshal(text, secrets) == nil
}

func (m *Model) dropKey(v *volume) { m.parts.Descriptors.Remove(v.cachedKeyName()) }
