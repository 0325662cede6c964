//go:build lab

package lab

import (
	"encoding/base64"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/uuid"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

// TestOPI has grpcurl make an encrypted, limited drive in the order of Intel's bridge, and Linux use it.
func TestOPI(t *testing.T) {
	target := newNvmet(t)
	volume := target.addVolume(t, 4096, 16)
	address, port, err := net.SplitHostPort(target.listen(t, 1))
	must(t, err)
	daemon := rig.StartDaemon(t, rig.Options{Supervised: true})
	call := func(method, format string, args ...any) string {
		command := exec.CommandContext(t.Context(), "grpcurl", "-plaintext", "-d", "@", "unix://"+daemon.Socket, "opi_api.storage.v1."+method)
		command.Stdin = strings.NewReader(fmt.Sprintf(format, args...))
		return rig.Output(t, command)
	}
	const readMegabytes = 2
	shown, key := uuid.NewString(), base64.StdEncoding.EncodeToString([]byte("sixteen bytes, and sixteen more."))
	call("FrontendNvmeService/CreateNvmeSubsystem", `{"nvme_subsystem_id": "s",
		"nvme_subsystem": {"spec": {"nqn": "nqn.2026-12.test:opi", "serial_number": "opi-serial", "model_number": "opi-model", "max_namespaces": 11}}}`)
	call("FrontendNvmeService/CreateNvmeController", `{"parent": "nvmeSubsystems/s", "nvme_controller": {"spec": {"nvme_controller_id": 2,
		"trtype": "NVME_TRANSPORT_TYPE_PCIE", "pcie_id": {"port_id": 0, "physical_function": 0, "virtual_function": 0}, "max_nsq": 5, "max_ncq": 5}}}`)
	call("NvmeRemoteControllerService/CreateNvmeRemoteController", `{"nvme_remote_controller_id": "tcp0", "nvme_remote_controller": {"multipath": "NVME_MULTIPATH_MULTIPATH"}}`)
	call("NvmeRemoteControllerService/CreateNvmePath", `{"parent": "nvmeRemoteControllers/tcp0", "nvme_path": {"trtype": "NVME_TRANSPORT_TYPE_TCP",
		"traddr": %q, "fabrics": {"trsvcid": %s, "subnqn": %q, "adrfam": "NVME_ADDRESS_FAMILY_IPV4", "hostnqn": %q}}}`, address, port, target.nqn, hostNQN)
	call("MiddleendQosVolumeService/CreateQosVolume", `{"qos_volume": {"volume_name_ref": "tcp0n1", "limits": {"max": {"rw_iops_kiops": 3, "rd_bandwidth_mbs": %d}}}}`, readMegabytes)
	call("MiddleendEncryptionService/CreateEncryptedVolume", `{"encrypted_volume": {"volume_name_ref": "tcp0n1", "cipher": "ENCRYPTION_TYPE_AES_XTS_128", "key": %q}}`, key)
	call("FrontendNvmeService/CreateNvmeNamespace", `{"parent": "nvmeSubsystems/s", "nvme_namespace_id": "n",
		"nvme_namespace": {"spec": {"volume_name_ref": "tcp0n1", "host_nsid": 10, "uuid": %q, "nguid": %[1]q, "eui64": 258}}}`, shown)

	device, err := daemon.Control.GetDevice(rig.Context(t), &npidv1.GetDeviceRequest{Device: "pf0vf0"})
	must(t, err)
	host := startHost(t, vfioUserDevice(device.GetDevice().GetPath())...)
	disk := host.disk(t, shown)
	host.run(t, `cd /sys/block/$(basename %s); grep -x 10 nsid; grep '01 02$' eui; grep opi-serial device/serial; grep opi-model device/model`, disk)
	job := fioVerified + " --filename=" + disk + " --rw=randwrite --bs=16k --size=1m"
	host.run(t, "%s; echo plaintext | dd of=%s bs=4k seek=2048 count=1 oflag=direct conv=sync,fsync", job, disk)

	daemon.Crash(t)
	host.run(t, "%s --verify_only", job)
	var report struct {
		Jobs []struct {
			Read struct{ BW int } // in KiB/s
		}
	}
	host.runJSON(t, &report, "fio --name=limited --filename=%s --direct=1 --ioengine=libaio --iodepth=4 --rw=read --bs=128k --size=6m --output-format=json", disk)
	if rate := report.Jobs[0].Read.BW; rate == 0 || rate > 1.5*readMegabytes*1024 {
		t.Errorf("fio read %d KiB/s", rate)
	}
	host.run(t, "dd if=%s bs=4k skip=2048 count=1 iflag=direct | grep -c plaintext", disk)
	target.run(t, "[ $(grep -c plaintext %s) = 0 ]", volume.disk)
	if state := call("FrontendNvmeService/GetNvmeNamespace", `{"name": "nvmeSubsystems/s/nvmeNamespaces/n"}`); !strings.Contains(state, "OPER_STATE_ONLINE") {
		t.Errorf("after a restart, the namespace is %s", state)
	}
}
