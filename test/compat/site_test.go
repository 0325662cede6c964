//go:build compat

package compat

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// The target is on loopback and executes what it reads at once, so its write fence can be short.
const shortFence = "fabric: {defaults: {fence_time: 50ms}}"

// site is a daemon and a target, managed with a release's npictl whichever daemon runs.
type site struct {
	release rig.Release
	daemon  *rig.Daemon
	target  *rig.Target
	keyFile string
}

func newSite(t *testing.T, release rig.Release, options rig.Options, blockBytes ...int) *site {
	t.Helper()
	s := &site{release: release, target: rig.StartTargetWith(t, blockBytes...), keyFile: filepath.Join(t.TempDir(), "key")}
	s.daemon = rig.StartDaemon(t, options)
	s.npictl(t, "volume", "new-key", s.keyFile)
	return s
}

func (s *site) npictl(t *testing.T, args ...string) string {
	t.Helper()
	return rig.Output(t, exec.Command(s.release.Program(t, "npictl"), append([]string{"--address", "unix:" + s.daemon.Socket}, args...)...))
}

// ask reads npictl's JSON, which has only the fields that the release knows.
func (s *site) ask(t *testing.T, reply proto.Message, args ...string) {
	t.Helper()
	must(t, protojson.Unmarshal([]byte(s.npictl(t, append(args, "--json")...)), reply))
}

func (s *site) attach(t *testing.T, volumeID, device string, flags ...string) {
	t.Helper()
	s.npictl(t, append([]string{"volume", "attach", volumeID, "--device", device}, flags...)...)
}

// discovered and direct are the two sets of flags by which a volume is found.
func (s *site) discovered(flags ...string) []string {
	return append(flags, "--discovery", s.target.Address)
}

func (s *site) direct(flags ...string) []string {
	return append(flags, "--path", s.target.Address, "--subnqn", target.DefaultNQN)
}

// inventory is what npictl says of everything, less what changes from moment to moment.
func (s *site) inventory(t *testing.T) (lines []string) {
	t.Helper()
	var (
		devices npidv1.ListDevicesResponse
		volumes npidv1.ListVolumesResponse
	)
	daemon, err := s.daemon.Control.GetStatus(rig.Context(t), &npidv1.GetStatusRequest{})
	must(t, err)
	lines = append(lines, daemon.GetHostnqn())
	s.ask(t, &devices, "device", "list")
	for _, d := range devices.GetDevices() {
		d.State, d.LastError, d.Queues = 0, "", 0
		lines = append(lines, fmt.Sprint(d))
	}
	s.ask(t, &volumes, "volume", "list")
	for _, v := range volumes.GetVolumes() {
		v.State, v.LastError, v.Fences, v.Paths, v.Discovery = 0, "", 0, nil, nil
		lines = append(lines, fmt.Sprint(v))
	}
	return lines
}
