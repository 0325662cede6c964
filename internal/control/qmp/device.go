package qmp

import (
	"encoding/json"
	"strings"
	"time"
)

// MessageTimeout is how long QEMU is told to wait for a vfio-user reply. After its default of 5 s it gives up
// on the message, and the late reply then breaks the connection for good. So this outlasts any absence of the daemon.
const MessageTimeout = 24 * time.Hour

// Drive is QEMU's description of a vfio-user device, for -device or device_add.
type Drive struct {
	Driver string `json:"driver"`
	ID     string `json:"id,omitempty"`
	Bus    string `json:"bus,omitempty"`
	Addr   string `json:"addr,omitempty"`
	Socket struct {
		Type string `json:"type"`
		Path string `json:"path"`
	} `json:"socket"`
	TimeoutMS int64 `json:"x-msg-timeout"`
}

// NewDrive describes the device at a socket. QEMU chooses its slot.
func NewDrive(socketPath string) Drive {
	d := Drive{Driver: "vfio-user-pci", TimeoutMS: MessageTimeout.Milliseconds()}
	d.Socket.Type, d.Socket.Path = "unix", socketPath
	return d
}

// String is the argument of -device.
func (d Drive) String() string {
	text, _ := json.Marshal(d) // Strings and numbers cannot fail.
	return string(text)
}

// ShellWord is the argument of -device, quoted for a POSIX shell.
func (d Drive) ShellWord() string {
	return "'" + strings.ReplaceAll(d.String(), "'", `'\''`) + "'"
}

// DriveID is the id that a device has in QEMU.
func DriveID(deviceName string) string { return "npid-" + deviceName }
