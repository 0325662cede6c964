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

var effectiveUID = os.Geteuid

// systemdDir is the first folder in one of systemd's lists.
func systemdDir(variable string) string {
	first, _, _ := strings.Cut(os.Getenv(variable), ":")
	return first
}

func defaultStateDir() string {
	if dir := systemdDir("STATE_DIRECTORY"); dir != "" {
		return dir
	}
	return userDir("XDG_STATE_HOME", ".local/state", systemStateDir)
}

func defaultRunDir() string { return cmp.Or(systemdDir("RUNTIME_DIRECTORY"), userRunDir()) }

// userRunDir is never under /tmp, where another user could make the folder first.
func userRunDir() string { return userDir("XDG_RUNTIME_DIR", ".local/run", systemRunDir) }

func userDir(variable, inHome, system string) string {
	if effectiveUID() == 0 {
		return system
	}
	if dir := os.Getenv(variable); dir != "" {
		return filepath.Join(dir, "npid")
	}
	if home, err := os.UserHomeDir(); err == nil {
		return filepath.Join(home, inHome, "npid")
	}
	return system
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

// RunMode is the mode that the run folder is made with.
func (c *Config) RunMode() os.FileMode {
	if c.GRPC.Group != "" {
		return 0o751 // for that group to reach the socket
	}
	return 0o750
}

// GRPCAddresses is where the services listen.
func (c *Config) GRPCAddresses() []string {
	if len(c.GRPC.Listen) == 0 {
		return []string{socketAddress(c.RunDir)}
	}
	return c.GRPC.Listen
}
