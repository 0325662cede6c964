//go:build system

package daemon_test

import (
	"encoding/base64"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/daemon/daemontest"
)

func TestGrpcurlProvisionsByReflection(t *testing.T) {
	r := daemontest.New(t, 1)
	r.Config.GRPC.Listen = []string{"127.0.0.1:0"}
	r.Start()
	grpcurl := func(method, request, want string) {
		t.Helper()
		command := exec.CommandContext(t.Context(), "grpcurl", "-plaintext", "-d", "@", r.Daemon.GRPCAddress(), method)
		command.Stdin = strings.NewReader(request)
		if output, err := command.CombinedOutput(); err != nil || !strings.Contains(string(output), want) {
			t.Fatalf("%s: %v\n%s", method, err, output)
		}
	}
	encode := base64.StdEncoding.EncodeToString
	host, port, _ := net.SplitHostPort(r.Target.Address())

	grpcurl("sma.StorageManagementAgent/CreateDevice", `{"nvme": {"physical_id": 0}}`, "nvme:pf0vf0")
	grpcurl("sma.StorageManagementAgent/AttachVolume", fmt.Sprintf(`{"device_handle": "nvme:pf0vf0", "volume": {
		"volume_id": %q,
		"nvmf": {"discovery": {"discovery_endpoints": [{"trtype": "tcp", "traddr": %q, "trsvcid": %q}]}},
		"crypto": {"cipher": "AES_XTS", "key": %q, "key2": %q}}}`,
		encode(r.IDs[0][:]), host, port, encode([]byte(daemontest.Key)), encode([]byte(daemontest.Key2))), "{}")
	grpcurl("npid.v1.ControlService/ListVolumes", "{}", "VOLUME_STATE_ONLINE")
	grpcurl("grpc.health.v1.Health/Check", "{}", "SERVING")
}
