package config

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// DefaultFile is where the packages put the configuration.
const DefaultFile = "/etc/npid/npid.yaml"

const (
	socketName     = "npid.sock"
	systemRunDir   = "/run/npid"
	systemStateDir = "/var/lib/npid"
	credentialName = "master-key"
)

// systemdDir is the first folder in one of systemd's lists.
func systemdDir(variable string) string {
	first, _, _ := strings.Cut(os.Getenv(variable), ":")
	return first
}

func defaultStateDir() string {
	if dir := systemdDir("STATE_DIRECTORY"); dir != "" {
		return dir
	}
	home, err := os.UserHomeDir()
	if err != nil || os.Geteuid() == 0 {
		return systemStateDir
	}
	return filepath.Join(cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(home, ".local/state")), "npid")
}

func defaultRunDir() string { return cmp.Or(systemdDir("RUNTIME_DIRECTORY"), userRunDir()) }

func userRunDir() string {
	if os.Geteuid() == 0 {
		return systemRunDir
	}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); dir != "" {
		return filepath.Join(dir, "npid")
	}
	// Not under /tmp, where another user could make the folder first.
	if home, err := os.UserHomeDir(); err == nil {
		return filepath.Join(home, ".local/run/npid")
	}
	return systemRunDir
}

func defaultMasterKeyFile() string {
	dir := os.Getenv("CREDENTIALS_DIRECTORY")
	if path := filepath.Join(dir, credentialName); dir != "" && exists(path) {
		return path
	}
	return ""
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// DefaultGRPCAddress is where a client looks for the daemon: this user's own if there is one, else the system's.
func DefaultGRPCAddress() string {
	if dir := userRunDir(); exists(filepath.Join(dir, socketName)) {
		return socketAddress(dir)
	}
	return socketAddress(systemRunDir)
}

func socketAddress(runDir string) string {
	return fmt.Sprint(unixPrefix, filepath.Join(runDir, socketName))
}

// GRPCAddresses is where the services listen.
func (c *Config) GRPCAddresses() []string {
	if len(c.GRPC.Listen) == 0 {
		return []string{socketAddress(c.RunDir)}
	}
	return c.GRPC.Listen
}
