//go:build lab

package lab

import (
	"strings"
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func (f *fabric) update(t *testing.T, request *npidv1.UpdateVolumeRequest) error {
	t.Helper()
	request.VolumeId = f.volume.id
	_, err := f.daemon.Control.UpdateVolume(rig.Context(t), request)
	return err
}

// TestUpdateUnderLinux replaces a volume's path and rotates its secret, while fio verifies in a guest.
func TestUpdateUnderLinux(t *testing.T) {
	f := &fabric{target: newNvmet(t), daemon: rig.StartDaemon(t, rig.Options{Pollers: 2})}
	f.volume, f.device = f.target.addVolume(t, 4096, 32), f.daemon.CreateDevice(t, rig.Function(0))
	newSecret := func() *npidv1.Authentication {
		return &npidv1.Authentication{HostSecret: f.target.secret(t, "gen-dhchap-key --hmac=1 --nqn="+hostNQN)}
	}
	first, second := newSecret(), newSecret()
	f.target.configfs(t, `host=hosts/%s; mkdir $host; echo %s >$host/dhchap_key; echo ffdhe2048 >$host/dhchap_dhgroup
		echo 0 >$subsystem/attr_allow_any_host; ln -s $PWD/$host $subsystem/allowed_hosts/`, hostNQN, first.GetHostSecret())
	spec := f.spec(f.target.listen(t, 1))
	spec.Connection.Authentication = first
	f.daemon.Attach(t, f.device, spec)
	host := startHost(t, vfioUserDevice(f.device.GetPath())...)
	disk := host.disk(t, f.volume.id)
	stop := host.startLoad(t, disk)
	change := func(request *npidv1.UpdateVolumeRequest) {
		t.Helper()
		must(t, f.update(t, request))
		host.awaitWrites(t, disk)
	}
	closePort := func(port int) { f.target.configfs(t, "rm ports/%d/subsystems/*", port) }

	change(&npidv1.UpdateVolumeRequest{Discovery: &npidv1.AddressList{}, Paths: &npidv1.AddressList{Addresses: []string{f.target.listen(t, 2)}}})
	closePort(1)
	if err := f.update(t, &npidv1.UpdateVolumeRequest{Authentication: second}); err == nil || !strings.Contains(err.Error(), "secret") {
		t.Errorf("a secret that the target does not have yet gave %v", err)
	}
	f.target.configfs(t, "echo %s >hosts/%s/dhchap_key", second.GetHostSecret(), hostNQN)
	change(&npidv1.UpdateVolumeRequest{Authentication: second})
	change(&npidv1.UpdateVolumeRequest{Paths: &npidv1.AddressList{}, Discovery: &npidv1.AddressList{Addresses: []string{f.target.listen(t, 1)}}})
	closePort(2)
	host.awaitWrites(t, disk)
	stop()

	stats, err := f.daemon.Control.GetStats(rig.Context(t), &npidv1.GetStatsRequest{})
	must(t, err)
	if v := stats.GetVolumes()[0]; v.GetFencedWrites()+v.GetRead().GetErrors()+v.GetWrite().GetErrors() != 0 {
		t.Errorf("there were write fences or errors: %v", v)
	}
}
