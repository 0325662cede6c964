package intent

import (
	"os"
	"path/filepath"
)

// StandIn returns a folder to give [Open] in place of a state folder that cannot be read.
// It vouches for runDir, so the caller must know that the last process used that.
func StandIn(runDir string) (stateDir string) {
	stateDir = filepath.Join(runDir, folderName, "stand-in")
	generation, _ := os.ReadFile(filepath.Join(runDir, folderName, runGeneration))
	// Whatever fails here errs towards a wait.
	_ = os.MkdirAll(stateDir, 0o700)
	_ = os.WriteFile(filepath.Join(stateDir, stateGeneration), generation, 0o600)
	return stateDir
}
