package config

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
)

// maxNamedFileBytes is ample for a key, or a bundle of certificates.
const maxNamedFileBytes = 4 << 20

// namedFiles is the content of the keys and certificates that the settings name, by path.
type namedFiles map[string][]byte

// read goes to the disk only the first time.
func (f namedFiles) read(path string) ([]byte, error) {
	if content, ok := f[path]; ok {
		return content, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxNamedFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(content) > maxNamedFileBytes {
		return nil, fmt.Errorf("%s: too large to be a key file", path)
	}
	f[path] = content
	return content, nil
}

// snapshot holds the file's text, and not the struct, since every later release reads that text.
type snapshot struct {
	Path  string     `json:"path"`
	Text  []byte     `json:"text"`
	Files namedFiles `json:"files"`
	// Overrides has the settings that flags and the environment can change.
	Overrides map[string]json.RawMessage `json:"overrides"`
}

func (c *Config) overridable() map[string]any {
	return map[string]any{
		"state_dir": &c.StateDir, "run_dir": &c.RunDir, "log.level": &c.Log.Level,
		"grpc.listen": &c.GRPC.Listen, "grpc.insecure_plaintext": &c.GRPC.Insecure,
		"metrics.listen": &c.Metrics.Listen, "metrics.pprof": &c.Metrics.Pprof,
		"pollers.count": &c.Pollers.Count, "accel.driver": &c.Accel.Driver,
	}
}

// Snapshot returns all that [Restore] needs of a checked configuration. That
// includes the secrets that it names, so it must never be written to a disk.
func (c *Config) Snapshot() ([]byte, error) {
	overrides := map[string]json.RawMessage{}
	for key, setting := range c.overridable() {
		overrides[key], _ = json.Marshal(setting) // They are text, numbers and flags.
	}
	return json.Marshal(snapshot{Path: c.path, Text: c.text, Files: c.files, Overrides: overrides})
}

// Restore returns the checked configuration in a snapshot, and reads no file.
// It names no master key file, since the store's image has that.
func Restore(text []byte) (*Config, error) {
	var s snapshot
	if err := json.Unmarshal(text, &s); err != nil {
		return nil, err
	}
	c, err := parse(s.Path, s.Text)
	if err != nil {
		return nil, err
	}
	for key, setting := range c.overridable() {
		if value, ok := s.Overrides[key]; ok {
			if err := json.Unmarshal(value, setting); err != nil {
				return nil, fmt.Errorf("%s: %w", key, err)
			}
		}
	}
	c.Keys.MasterKeyFile, c.Keys.PreviousMasterKeyFile = "", ""
	return c, c.check(s.Files)
}
