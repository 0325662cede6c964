package sma

import (
	"bytes"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"
)

// stampFile holds a boot id and a random token. The state folder and the marker
// folder have the same one for as long as no process has used one without the other.
const stampFile = "stamp"

func (m *Model) stampPaths() (ofState, ofMarks string) {
	return filepath.Join(m.config.StateDir, stampFile), filepath.Join(m.config.RunDir, markerFolder, stampFile)
}

// checkMarks reports whether the last process's marks are gone, and if so how long it has been dead, at least.
// Call settle once every volume that must be held has its mark.
func (m *Model) checkMarks() (lost bool, deadFor time.Duration, settle func()) {
	ofState, ofMarks := m.stampPaths()
	// Whatever cannot be read errs towards a wait.
	stamp, _ := os.ReadFile(ofState)
	twin, _ := os.ReadFile(ofMarks)
	bootID, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	lost = len(stamp) == 0 || !bytes.Equal(stamp, twin)
	newBootID := !bytes.HasPrefix(stamp, bootID)

	// It takes both to prove a reboot: some containers have boot ids of their own, and clocks are stepped.
	if info, err := os.Stat(ofState); err == nil && newBootID && time.Since(info.ModTime()) > m.parts.Uptime {
		deadFor = m.parts.Uptime
	}
	return lost, deadFor, func() {
		if lost || newBootID {
			m.restamp(append(bootID, rand.Text()...))
		}
	}
}

func (m *Model) restamp(stamp []byte) {
	ofState, ofMarks := m.stampPaths()
	if err := errors.Join(os.WriteFile(ofState, stamp, 0o600), os.WriteFile(ofMarks, stamp, 0o600)); err != nil {
		m.log.Warn("cannot record this start, so the next will hold every volume for its fence time", zap.Error(err))
	}
}
