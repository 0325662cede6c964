//go:build lab

package lab

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// fabric is a daemon with one drive, and a volume on Linux's target that is not yet attached.
type fabric struct {
	target *nvmet
	volume *nvmetVolume
	daemon *rig.Daemon
	device *npidv1.Device
}

func newFabric(t *testing.T) *fabric {
	t.Helper()
	f := &fabric{target: newNvmet(t), daemon: rig.StartDaemon(t, rig.Options{Pollers: 2})}
	f.volume = f.target.addVolume(t, 4096, 8)
	f.device = f.daemon.CreateDevice(t, rig.Function(0))
	return f
}

func (f *fabric) spec(discovery ...string) *npidv1.VolumeSpec {
	spec := rig.Volume(f.volume.id, discovery...)
	spec.Connection.Hostnqn = hostNQN
	return spec
}

func (f *fabric) attachAndLoad(t *testing.T, spec *npidv1.VolumeSpec) *rig.Load {
	t.Helper()
	f.daemon.Attach(t, f.device, spec)
	return rig.StartLoad(t, f.device.GetPath(), host.Options{}, workload.VerifyOptions{Seed: 1, Depth: 8, MaxIOBytes: 64 << 10})
}

func (f *fabric) expectRefusal(t *testing.T, spec *npidv1.VolumeSpec, why string) {
	t.Helper()
	_, err := f.daemon.Control.AttachVolume(rig.Context(t), &npidv1.AttachVolumeRequest{Device: f.device.GetName(), Volume: spec})
	if err == nil || !strings.Contains(err.Error(), why) {
		t.Fatalf("attaching gave %v, want an error that says %q", err, why)
	}
	t.Log(err)
}

func TestTargetRestart(t *testing.T) {
	f := newFabric(t)
	load := f.attachAndLoad(t, f.spec(f.target.listen(t, 1)))
	f.target.unconfigure(t)
	f.target.configure(t)
	f.target.listen(t, 1)
	load.AwaitProgress(t)
	load.Finish(t)
	if path := f.daemon.Describe(t, f.volume.id).GetPaths()[0]; path.GetReconnects() == 0 {
		t.Errorf("the path never reconnected: %v", path)
	}
}

func TestANAFailover(t *testing.T) {
	f := newFabric(t)
	const setState = "echo %s >ports/%d/ana_groups/1/ana_state"
	f.target.configfs(t, setState, "inaccessible", 2)
	addresses := []string{f.target.listen(t, 1), f.target.listen(t, 2)}
	load := f.attachAndLoad(t, f.spec(addresses...)) // Each port's discovery log lists only that port.

	for _, port := range []int{2, 1} {
		f.target.configfs(t, setState, "inaccessible", 3-port)
		f.target.configfs(t, setState, "optimized", port)
		rig.Eventually(t, "only the other path to be optimized", func() bool {
			paths := f.daemon.Describe(t, f.volume.id).GetPaths()
			for _, path := range paths {
				if (path.GetAnaState() == "optimized") != (path.GetAddress() == addresses[port-1]) {
					return false
				}
			}
			return len(paths) == 2
		})
		load.AwaitProgress(t)
	}
	load.Finish(t)
}

func TestTwoWayAuthentication(t *testing.T) {
	f := newFabric(t)
	secrets := &npidv1.Authentication{
		HostSecret:       f.target.secret(t, "gen-dhchap-key --hmac=1 --nqn="+hostNQN),
		ControllerSecret: f.target.secret(t, "gen-dhchap-key --hmac=0"),
	}
	f.target.configfs(t, `host=hosts/%s; mkdir $host
		echo %s >$host/dhchap_key; echo %s >$host/dhchap_ctrl_key; echo ffdhe2048 >$host/dhchap_dhgroup
		echo 0 >$subsystem/attr_allow_any_host; ln -s $PWD/$host $subsystem/allowed_hosts/`,
		hostNQN, secrets.GetHostSecret(), secrets.GetControllerSecret())
	spec := f.spec(f.target.listen(t, 1))

	wrong := f.target.secret(t, "gen-dhchap-key --hmac=0")
	spec.Connection.Authentication = &npidv1.Authentication{HostSecret: wrong, ControllerSecret: secrets.GetControllerSecret()}
	f.expectRefusal(t, spec, "secret")
	spec.Connection.Authentication = &npidv1.Authentication{HostSecret: secrets.GetHostSecret(), ControllerSecret: wrong}
	f.expectRefusal(t, spec, "secret")

	spec.Connection.Authentication = secrets
	f.attachAndLoad(t, spec).Finish(t)
}

func TestTLS(t *testing.T) {
	f := newFabric(t)
	keys := []string{f.target.secret(t, "gen-tls-key --hmac=1"), f.target.secret(t, "gen-tls-key --hmac=2")} // of 32 and 48 bytes
	f.target.configfs(t, `for key in %s; do for identity in 0 1; do
			for nqn in %s nqn.2014-08.org.nvmexpress.discovery; do
				nvme check-tls-key --insert --identity=$identity --keydata=$key --hostnqn=%s --subsysnqn=$nqn
			done
		done; done
		printf '[authenticate]\nkeyrings=.nvme\n' >/tmp/tlshd.conf
		tlshd -s -c /tmp/tlshd.conf >/tmp/tlshd.log 2>&1 &
		until grep -qi 'built from' /tmp/tlshd.log; do [ $SECONDS -lt 60 ]; sleep 0.2; done
		modprobe tls
		echo tls1.3 >ports/1/addr_tsas`, strings.Join(keys, " "), f.target.nqn, hostNQN)
	spec := f.spec(f.target.listen(t, 1))

	for identity := range uint32(2) {
		// The lab's nvme-cli is older than libnvme 1.16.
		spec.Connection.Tls = &npidv1.Tls{Key: keys[identity], IdentityVersion: identity, LegacyLabels: true}
		f.daemon.Attach(t, f.device, spec)
		// The load comes after the change of key, since it would starve tlshd of the target's one CPU.
		spec.Connection.Tls.Key = keys[1-identity]
		must(t, f.update(t, &npidv1.UpdateVolumeRequest{Tls: &npidv1.TlsChange{Key: keys[1-identity]}}))
		f.attachAndLoad(t, spec).Finish(t)
		f.daemon.Detach(t, f.volume.id)
	}

	wrong := proto.CloneOf(spec)
	wrong.Connection.Tls.Key = f.target.secret(t, "gen-tls-key --hmac=1")
	f.expectRefusal(t, wrong, "key")
}
