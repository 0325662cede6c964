package opi_test

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var must = daemontest.Must

var (
	rawKey, _ = hex.DecodeString(daemontest.Key + daemontest.Key2)
	key       = base64.StdEncoding.EncodeToString(rawKey)
	otherKey  = base64.StdEncoding.EncodeToString([]byte(daemontest.Key2[:32] + daemontest.Key[:32]))
	psk       = base64.StdEncoding.EncodeToString([]byte(daemontest.TLSKey))
)

const (
	subsystemName  = "nvmeSubsystems/s"
	controllerName = subsystemName + "/nvmeControllers/c"
	namespaceName  = subsystemName + "/nvmeNamespaces/n"
	remoteName     = "nvmeRemoteControllers/r"
	pathName       = remoteName + "/nvmePaths/p"
)

// call is a method's short name, and its request as JSON.
type call struct{ method, request string }

func callf(method, format string, arguments ...any) call {
	return call{method, fmt.Sprintf(format, arguments...)}
}

func named(method, name string) call { return callf(method, `{"name": %q}`, name) }

func subsystem(fields string) call {
	return callf("CreateNvmeSubsystem", `{"nvme_subsystem_id": "s", "nvme_subsystem": {"spec": {"nqn": "nqn.2026-01.test:s" %s}}}`, fields)
}

func controller(fields string) call {
	return callf("CreateNvmeController", `{"parent": %q, "nvme_controller_id": "c",
		"nvme_controller": {"spec": {"trtype": "NVME_TRANSPORT_TYPE_PCIE", "pcie_id": {"physical_function": 0} %s}}}`, subsystemName, fields)
}

func namespace(ref, fields string) call {
	return callf("CreateNvmeNamespace", `{"parent": %q, "nvme_namespace_id": "n", "nvme_namespace": {"spec": {"volume_name_ref": %q %s}}}`, subsystemName, ref, fields)
}

func remote(id, fields string) call {
	return callf("CreateNvmeRemoteController", `{"nvme_remote_controller_id": %q, "nvme_remote_controller": {"multipath": "NVME_MULTIPATH_FAILOVER" %s}}`, id, fields)
}

func encrypted(ref, key string) call {
	return callf("CreateEncryptedVolume", `{"encrypted_volume_id": "e",
		"encrypted_volume": {"volume_name_ref": %q, "cipher": "ENCRYPTION_TYPE_AES_XTS_256", "key": %q}}`, ref, key)
}

func limited(ref, limits string) call {
	return callf("CreateQosVolume", `{"qos_volume_id": "q", "qos_volume": {"volume_name_ref": %q, "limits": %s}}`, ref, limits)
}

const threeKIOPS = `{"max": {"rw_iops_kiops": 3}}`

type rig struct {
	*daemontest.Rig
	t *testing.T
}

func newRig(t *testing.T) rig { return rig{daemontest.New(t, 2), t} }

func start(t *testing.T) rig {
	r := newRig(t)
	r.Start()
	return r
}

func (r rig) pathTo(address, remoteID, id string) call {
	host, port, _ := net.SplitHostPort(address)
	return callf("CreateNvmePath", `{"parent": "nvmeRemoteControllers/%s", "nvme_path_id": %q, "nvme_path": {"trtype": "NVME_TRANSPORT_TYPE_TCP",
		"traddr": %q, "fabrics": {"trsvcid": %s, "subnqn": %q, "adrfam": "NVME_ADDRESS_FAMILY_IPV4"}}}`, remoteID, id, host, port, r.Target.NQN())
}

func (r rig) path(remoteID string) call { return r.pathTo(r.Target.Address(), remoteID, "p") }

// drive makes an encrypted, limited drive of the target's first volume.
func (r rig) drive() []call {
	return []call{subsystem(""), controller(""), remote("r", ""), r.path("r"), limited("rn1", threeKIOPS), encrypted("rn1", key), namespace("rn1", "")}
}

var teardown = []call{
	named("DeleteNvmeNamespace", namespaceName), named("DeleteEncryptedVolume", "encryptedVolumes/e"), named("DeleteQosVolume", "qosVolumes/q"),
	named("DeleteNvmePath", pathName), named("DeleteNvmeRemoteController", remoteName),
	named("DeleteNvmeController", controllerName), named("DeleteNvmeSubsystem", subsystemName),
}

func findMethod(name string) (found protoreflect.MethodDescriptor) {
	protoregistry.GlobalFiles.RangeFilesByPackage("opi_api.storage.v1", func(file protoreflect.FileDescriptor) bool {
		for i := 0; i < file.Services().Len() && found == nil; i++ {
			found = file.Services().Get(i).Methods().ByName(protoreflect.Name(name))
		}
		return found == nil
	})
	return found
}

// try returns the reply as JSON without spaces.
func (r rig) try(c call) (string, error) {
	r.t.Helper()
	method := findMethod(c.method)
	request, reply := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	must(r.t, protojson.Unmarshal([]byte(c.request), request))
	err := r.Conn.Invoke(r.t.Context(), fmt.Sprintf("/%s/%s", method.Parent().FullName(), c.method), request, reply)
	text := strings.Join(strings.Fields(protojson.Format(reply)), "")
	r.hasNoSecret("the reply to "+c.method, []byte(text+fmt.Sprint(err)))
	return text, err
}

func (r rig) hasNoSecret(what string, text []byte) {
	r.t.Helper()
	for _, secret := range []string{key, string(rawKey[:32]), daemontest.Key, psk, daemontest.TLSKey} {
		if bytes.Contains(text, []byte(secret)) {
			r.t.Errorf("%s has a secret", what)
		}
	}
}

func (r rig) do(calls ...call) (reply string) {
	r.t.Helper()
	for _, c := range calls {
		var err error
		if reply, err = r.try(c); err != nil {
			r.t.Fatalf("%s %s: %v", c.method, c.request, err)
		}
	}
	return reply
}

func (r rig) refused(want codes.Code, calls ...call) {
	r.t.Helper()
	for _, c := range calls {
		if _, err := r.try(c); status.Code(err) != want {
			r.t.Errorf("%s %s: got %v, want %v", c.method, c.request, err, want)
		}
	}
}

func (r rig) says(c call, want string) {
	r.t.Helper()
	if reply := r.do(c); !strings.Contains(reply, want) {
		r.t.Errorf("%s: got %s, want %s in it", c.method, reply, want)
	}
}

func (r rig) volumes() []*npidv1.Volume {
	r.t.Helper()
	reply, err := r.Control.ListVolumes(r.t.Context(), new(npidv1.ListVolumesRequest))
	must(r.t, err)
	return reply.Volumes
}

func (r rig) devices() []*npidv1.Device {
	r.t.Helper()
	reply, err := r.Control.ListDevices(r.t.Context(), new(npidv1.ListDevicesRequest))
	must(r.t, err)
	return reply.Devices
}

// hasDrive checks that the model holds what drive asks for.
func (r rig) hasDrive() {
	r.t.Helper()
	all := r.volumes()
	if len(all) != 1 || all[0].KeyBits != 256 || all[0].Limits.GetTotalIops() != 3000 || all[0].State == npidv1.VolumeState_VOLUME_STATE_LOCKED {
		r.t.Fatalf("the volumes are %v", all)
	}
}
