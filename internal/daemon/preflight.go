package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/dirlock"
)

// In the run folder.
const (
	runLockName = "npid.lock"
	runningName = "running.json"
)

// running is what a daemon tells the preflight of its successor. The first release tells nothing.
type running struct {
	StateDir string `json:"state_dir"`
	Ports    []int  `json:"ports"`
	// KeepsLastGood says that a successor can start without the state folder.
	KeepsLastGood bool   `json:"keeps_last_good"`
	MasterKeyRefs string `json:"master_key_refs,omitempty"`
}

// announce may fail, since a preflight can do without it.
func (d *Daemon) announce(keepsLastGood bool) {
	r := running{StateDir: d.config.StateDir, KeepsLastGood: keepsLastGood, MasterKeyRefs: masterKeyRefs(d.config)}
	for _, listener := range append([]net.Listener{d.httpListener}, d.grpcListeners...) {
		if tcp, ok := listener.(*net.TCPListener); ok {
			r.Ports = append(r.Ports, portOf(tcp.Addr().String()))
		}
	}
	text, _ := json.Marshal(r)
	path := filepath.Join(d.config.RunDir, runningName)
	_ = os.WriteFile(path, text, 0o600)
	d.atStop(func() { os.Remove(path) })
}

// Preflight says why this process could not start a daemon on c, in place of the
// one that may be running. It changes nothing. A warning would not stop the start.
func Preflight(c *config.Config) (warning, err error) {
	if err := c.Check(); err != nil {
		return nil, err
	}
	p := preflight{config: c, isRunning: dirlock.IsHeld(c.RunDir, runLockName)}
	if text, err := os.ReadFile(filepath.Join(c.RunDir, runningName)); err == nil && p.isRunning {
		_ = json.Unmarshal(text, &p.running)
	}
	devices, _ := filepath.Glob(filepath.Join(c.RunDir, "pf*vf*"))
	p.hasDevices = p.isRunning && len(devices) > 0

	faults := []error{
		c.Fault("run_dir", checkFolder(c.RunDir)),
		c.Fault("pollers.cpus", checkCPUs(c.Pollers.CPUs)),
	}
	if c.Accel.Driver == config.DriverLookaside {
		faults = append(faults, c.Fault("accel.cpus", checkCPUs(c.Accel.CPUs)))
	}
	faults = append(faults, p.checkListeners()...)

	state, err := patiently(p.readState, func(*store.State) {})
	switch {
	case err == nil:
		warning, err = p.checkMasterKey(state)
		faults = append(faults, err)
		if !p.isRunning && len(state.Devices) > 0 && dirlock.IsHeld(c.StateDir, store.LockName) {
			faults = append(faults, c.Fault("run_dir", errRunDirMoved))
		}
	case p.hasDevices && p.running.KeepsLastGood && p.running.StateDir == c.StateDir && !errors.Is(err, store.ErrNewer):
		warning = fmt.Errorf("a restart will use the last good configuration and the copy of the state in memory: %w", err)
	default:
		faults = append(faults, c.Fault("state_dir", err))
	}
	return warning, errors.Join(faults...)
}

type preflight struct {
	config                *config.Config
	isRunning, hasDevices bool // of the daemon in the run folder
	running               running
}

func (p *preflight) readState() (*store.State, error) {
	dir := p.config.StateDir
	if p.hasDevices && store.IsUnused(dir) {
		return nil, fmt.Errorf("%s: %w", dir, store.ErrOtherState)
	}
	if err := checkFolder(dir); err != nil {
		return nil, err
	}
	return store.Inspect(dir)
}

// checkFolder says why dir cannot be written to, or made.
func checkFolder(dir string) error {
	err := unix.Access(dir+"/.", unix.W_OK|unix.X_OK)
	if errors.Is(err, fs.ErrNotExist) && dir != filepath.Dir(dir) {
		return checkFolder(filepath.Dir(dir))
	} else if err != nil {
		return fmt.Errorf("cannot write in %s: %w", dir, err)
	}
	return nil
}

// checkCPUs pins a thread to each, which also finds those that are offline or outside the cpuset.
func checkCPUs(cpus []int) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // and never unlocked, so the thread is not used again
		for _, cpu := range cpus {
			var set unix.CPUSet
			set.Set(cpu)
			if unix.SchedSetaffinity(0, &set) != nil {
				result <- fmt.Errorf("CPU %d does not exist, or npid may not use it", cpu)
				return
			}
		}
		result <- nil
	}()
	return <-result
}

func (p *preflight) checkListeners() (faults []error) {
	c, seen := p.config, map[string]bool{}
	check := func(key, text string) {
		network, address, _ := config.SplitAddress(text)
		var err error
		switch {
		case seen[text] && (network == "unix" || portOf(address) != 0):
			err = fmt.Errorf("%s is given twice", text)
		case network == "unix":
			err = p.checkSocket(address)
		default:
			err = p.checkPort(address)
		}
		seen[text], faults = true, append(faults, c.Fault(key, err))
	}
	for i, text := range c.GRPCAddresses() {
		check(fmt.Sprintf("grpc.listen[%d]", i), text)
	}
	if c.Metrics.Enabled() {
		check("metrics.listen", c.Metrics.Listen)
	}
	groups, _ := os.Getgroups()
	if group, _ := c.GRPC.GroupID(); group >= 0 && os.Geteuid() != 0 && group != os.Getegid() && !slices.Contains(groups, group) {
		faults = append(faults, c.Fault("grpc.group", errors.New("the daemon's user is not a member")))
	}
	return faults
}

func (p *preflight) checkSocket(path string) error {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists, and is not a socket", path)
	}
	if dir := filepath.Dir(path); dir != p.config.RunDir && dir != p.config.StateDir {
		if err := unix.Access(dir+"/.", unix.W_OK|unix.X_OK); err != nil {
			return fmt.Errorf("cannot write in %s: %w", dir, err)
		}
	}
	return nil
}

func (p *preflight) checkPort(address string) error {
	listener, err := net.Listen("tcp", address)
	if err == nil {
		return listener.Close()
	}
	willBeFreed := p.isRunning && (p.running.StateDir == "" || slices.Contains(p.running.Ports, portOf(address)))
	if errors.Is(err, unix.EADDRINUSE) && willBeFreed {
		return nil
	}
	return err
}

func portOf(address string) int {
	_, text, _ := net.SplitHostPort(address)
	port, _ := strconv.Atoi(text)
	return port
}
