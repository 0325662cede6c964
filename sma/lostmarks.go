package sma

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"
)

const (
	// keptFile, in the marker folder, says that its marks go back to the last process.
	keptFile = "kept"
	// bootFile, in the state folder, tells a run folder that a reboot emptied from one that was removed.
	bootFile = "boot_id"
)

// bootID is nil if the kernel does not say.
func bootID() []byte {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return id
}

// lostMarks reports whether the last process's marks are gone, and if so how long it has been dead, at least.
func (m *Model) lostMarks() (lost bool, deadFor time.Duration) {
	if _, err := os.Stat(filepath.Join(m.config.RunDir, markerFolder, keptFile)); err == nil {
		return false, 0
	}
	if m.ranInThisBoot() {
		return true, 0
	}
	return true, m.parts.Uptime
}

func (m *Model) ranInThisBoot() bool {
	last, _ := os.ReadFile(filepath.Join(m.config.StateDir, bootFile))
	return bytes.Equal(last, bootID())
}

// keepMarks is called once every volume that must be held has its mark.
func (m *Model) keepMarks() {
	err := os.WriteFile(filepath.Join(m.config.RunDir, markerFolder, keptFile), nil, 0o600)
	if !m.ranInThisBoot() { // The file needs no sync: only a reboot can lose it.
		err = errors.Join(err, os.WriteFile(filepath.Join(m.config.StateDir, bootFile), bootID(), 0o600))
	}
	if err != nil {
		m.log.Warn("cannot record this start, so the next may misjudge whether writes can still land", zap.Error(err))
	}
}
