//go:build system

package opi_test

import (
	"encoding/base64"
	"os/exec"
	"strings"
	"testing"
)

// grpcurl wants want in the reply. It must fail if, and only if, want names a code.
func (r rig) grpcurl(c call, want string) {
	r.t.Helper()
	command := exec.CommandContext(r.t.Context(), "grpcurl", "-plaintext", "-d", "@", r.Daemon.GRPCAddress(), string(findMethod(c.method).FullName()))
	command.Stdin = strings.NewReader(c.request)
	output, err := command.CombinedOutput()
	if (err != nil) != strings.HasPrefix(want, "Code:") || !strings.Contains(string(output), want) {
		r.t.Fatalf("%s: %v\n%s", c.method, err, output)
	}
}

// The steps and fields are those that the READMEs of opi-spdk-bridge and opi-intel-bridge use.
func TestGrpcurlFollowsTheBridgesRecipes(t *testing.T) {
	r := newRig(t)
	r.Config.GRPC.Listen = []string{"127.0.0.1:0"}
	r.Start()
	const (
		second   = "nvmeSubsystems/second"
		id       = "5d0c7e1a-8a43-4b6f-9f27-3c1e6b90d4a8"
		onTCP    = `"trtype": "NVME_TRANSPORT_TYPE_TCP", "fabrics_id": {"traddr": "127.0.0.1", "trsvcid": "0", "adrfam": "NVME_ADDRESS_FAMILY_IPV4"}`
		onVF     = `"trtype": "NVME_TRANSPORT_TYPE_PCIE", "pcie_id": {"port_id": 0, "physical_function": 0, "virtual_function": 3}`
		numbers  = `, "nvme_controller_id": 2, "max_nsq": 5, "max_ncq": 5`
		refusal  = "Code: Unimplemented"
		listForm = `{"parent": %q}`
	)
	another := func(spec string) call {
		return callf("CreateNvmeController", `{"parent": %q, "nvme_controller_id": "c", "nvme_controller": {"spec": {%s}}}`, second, spec)
	}
	shortKey := base64.StdEncoding.EncodeToString([]byte("sixteen bytes, and sixteen more."))
	for _, step := range []struct {
		call
		want string
	}{
		{subsystem(`, "serial_number": "first", "model_number": "drive", "max_namespaces": 11`), subsystemName},
		{call{"ListNvmeSubsystems", "{}"}, subsystemName},
		{named("GetNvmeSubsystem", subsystemName), "drive"},
		{controller(numbers), `"active": true`},
		{callf("ListNvmeControllers", listForm, subsystemName), controllerName},
		{named("GetNvmeController", controllerName), "PCIE"},

		{call{"CreateNvmeSubsystem", `{"nvme_subsystem_id": "second", "nvme_subsystem": {"spec": {"nqn": "nqn.2026-01.test:second"}}}`}, second},
		{another(onTCP + numbers), refusal},
		{another(onTCP), `"active": true`},
		{named("DeleteNvmeController", second+"/nvmeControllers/c"), "{}"},
		{another(onVF + numbers), `"active": true`},

		{remote("r", `, "tcp": {"hdgst": false, "ddgst": false}`), remoteName},
		{call{"ListNvmeRemoteControllers", "{}"}, remoteName},
		{named("GetNvmeRemoteController", remoteName), "FAILOVER"},
		{r.path("r"), pathName},
		{callf("ListNvmePaths", listForm, remoteName), pathName},
		{named("GetNvmePath", pathName), r.Target.NQN()},
		{callf("CreateNvmePath", `{"parent": %q, "nvme_path": {"trtype": "NVME_TRANSPORT_TYPE_PCIE", "traddr": "0000:02:00.0"}}`, remoteName), refusal},

		{limited("rn1", threeKIOPS), "qosVolumes/q"},
		{call{"CreateEncryptedVolume", strings.Replace(encrypted("rn1", shortKey).request, "XTS_256", "XTS_128", 1)}, "encryptedVolumes/e"},
		{namespace("rn1", `, "host_nsid": 10, "uuid": "`+id+`", "nguid": "`+id+`", "eui64": "1234567890123456789"`), "OPER_STATE_ONLINE"},
		{callf("ListNvmeNamespaces", listForm, subsystemName), namespaceName},
		{named("GetNvmeNamespace", namespaceName), id},
		{named("StatsNvmeNamespace", namespaceName), "stats"},
	} {
		r.grpcurl(step.call, step.want)
	}
	if all := r.volumes(); len(all) != 1 || all[0].KeyBits != 128 || all[0].Nsid != 10 || all[0].Limits.GetTotalIops() != 3000 {
		t.Errorf("the volumes are %v", all)
	}
	for _, c := range append([]call{named("DeleteNvmeController", second+"/nvmeControllers/c"), named("DeleteNvmeSubsystem", second)}, teardown...) {
		r.grpcurl(c, "{}")
	}
	if left := r.devices(); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}
