package opi_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestHostSeesWhatWasAskedFor(t *testing.T) {
	r, id, nguid := start(t), uuid.New(), uuid.New()
	r.do(subsystem(`, "serial_number": "serial", "model_number": "model"`), controller(`, "nvme_controller_id": 7, "max_nsq": 3, "max_ncq": 5`),
		remote("r", ""), r.path("r"), encrypted("rn1", key), namespace("e", fmt.Sprintf(`, "host_nsid": 10, "uuid": %q, "nguid": %q, "eui64": 258`, id, nguid)))
	r.Restart()
	device := r.devices()[0]
	host := r.Host(device)
	if c := host.Identity(); c.CNTLID != 7 || !bytes.HasPrefix(c.SN[:], []byte("serial ")) || !bytes.HasPrefix(c.MN[:], []byte("model ")) || device.Spec.GetPcie().MaxQueues != 3 {
		t.Errorf("controller %d has serial %q and model %q: %v", c.CNTLID, c.SN, c.MN, device)
	}
	ns, err := host.Namespace(t.Context(), 10)
	must(t, err)
	if ns.UUID != id || ns.Identity.NGUID != nguid || ns.Identity.EUI64 != [8]byte{6: 1, 7: 2} {
		t.Errorf("the identifiers are %x, %x and %x", ns.UUID, ns.Identity.NGUID, ns.Identity.EUI64)
	}
	disk, err := host.OpenDisk(t.Context(), 10)
	must(t, err)
	data := bytes.Repeat([]byte("plaintxt"), 512)
	must(t, disk.WriteAt(t.Context(), data, 0))
	for method, name := range map[string]string{
		"NvmeSubsystem": subsystemName, "NvmeController": controllerName, "NvmeNamespace": namespaceName,
		"NvmeRemoteController": remoteName, "EncryptedVolume": "encryptedVolumes/e",
	} {
		r.says(named("Stats"+method, name), `"writeBytesCount":4096,"writeOpsCount":1`)
	}
	if bytes.Equal(r.Target.Stored(1, 0, len(data)), data) {
		t.Error("the target has plaintext")
	}

	// The key's halves mean what key and key2 do.
	r.do(teardown[0], teardown[1])
	disk, err = r.Host(r.Create(daemontest.Function(1), r.Volume(0))).OpenDisk(t.Context(), 1)
	must(t, err)
	read := make([]byte, len(data))
	must(t, disk.ReadAt(t.Context(), read, 0))
	if !bytes.Equal(read, data) {
		t.Error("npid.v1 reads other data with the same key")
	}
}

func TestObjectsArriveInAnyOrder(t *testing.T) {
	r, random := start(t), rand.New(rand.NewPCG(1, 2))
	for range 6 {
		r.do(subsystem(""), remote("r", ""))
		calls := []call{controller(""), r.path("r"), encrypted("rn1", key), limited("encryptedVolumes/e", threeKIOPS), namespace("qosVolumes/q", "")}
		random.Shuffle(len(calls), func(i, j int) { calls[i], calls[j] = calls[j], calls[i] })
		r.do(calls[:4]...)
		if early := r.volumes(); len(early) > 0 {
			t.Fatalf("without %s, there is %v", calls[4].method, early)
		}
		r.do(calls[4])
		r.do(calls...)
		r.hasDrive()
		r.says(named("GetNvmeNamespace", namespaceName), "OPER_STATE_ONLINE")
		r.do(teardown[0], teardown[2], teardown[1])
		r.do(teardown[3:]...)
		if left := r.devices(); len(left) > 0 {
			t.Fatalf("%v is left", left)
		}
	}
}

// The volume has several names, through two remote controllers. Most calls are refused, which is fine.
func TestNoOrderOfCallsExportsPlaintext(t *testing.T) {
	r, random := start(t), rand.New(rand.NewPCG(3, 4))
	r.do(subsystem(""), remote("r", ""), remote("alias", ""))
	calls := append(slices.Clone(teardown[:4]), teardown[0], teardown[1], teardown[5], controller(""), controller(""),
		r.path("r"), r.path("alias"), named("DeleteNvmePath", "nvmeRemoteControllers/alias/nvmePaths/p"),
		encrypted("rn1", key), encrypted("q", key), limited("rn1", threeKIOPS),
		callf("UpdateEncryptedVolume", `{"encrypted_volume": {"name": "encryptedVolumes/e", "volume_name_ref": "rn2"}}`))
	for _, ref := range []string{"rn1", "aliasn1", r.IDs[0].String(), "e", "q", remoteName + "/nvmeRemoteNamespaces/rn1"} {
		calls = append(calls, namespace(ref, ""))
	}
	var seen [2]int // of plain and encrypted exports
	for range 300 {
		c := calls[random.IntN(len(calls))]
		_, _ = r.try(c)
		_, noCipher := r.try(named("GetEncryptedVolume", "encryptedVolumes/e"))
		_, noPath := r.try(named("GetNvmePath", pathName)) // Until it has had one, "rn1" is no volume yet.
		for _, v := range r.volumes() {
			if seen[v.KeyBits/256]++; v.KeyBits == 0 && noCipher == nil && noPath == nil {
				t.Fatalf("after %s %s, there is %v", c.method, c.request, v)
			}
		}
	}
	if min(seen[0], seen[1]) == 0 {
		t.Errorf("plain and encrypted exports were seen %v times", seen)
	}
}

func TestCipherStaysWhileItsVolumeIsExported(t *testing.T) {
	r := start(t)
	r.do(subsystem(""), remote("r", ""), r.path("r"), remote("alias", ""), r.path("alias"), encrypted("rn1", key), namespace("aliasn1", ""))
	r.refused(codes.FailedPrecondition, teardown[1])
	r.do(controller(""))
	r.refused(codes.FailedPrecondition, teardown[1], named("DeleteNvmePath", "nvmeRemoteControllers/alias/nvmePaths/p"), teardown[4], teardown[6])
	r.refused(codes.AlreadyExists, encrypted("rn1", otherKey))
	r.refused(codes.Unimplemented, callf("UpdateEncryptedVolume", `{"encrypted_volume": {"name": "encryptedVolumes/e", "key": %q}}`, otherKey))
	r.do(teardown[0])
	plain := r.Volume(0)
	plain.Encryption = nil
	if _, err := r.Control.AttachVolume(t.Context(), &npidv1.AttachVolumeRequest{Device: "pf0vf0", Volume: plain}); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("an attach without a key: %v", err)
	}
	r.do(teardown[1], namespace("rn1", ""))
	r.refused(codes.FailedPrecondition, encrypted("aliasn1", key))
}

func TestOtherAPIsObjects(t *testing.T) {
	r := start(t)
	r.Create(daemontest.Function(0), r.Volume(0))
	r.do(subsystem(""), remote("r", ""), r.path("r"), limited("rn1", threeKIOPS))
	r.refused(codes.AlreadyExists, controller(""))
	r.do(call{"CreateNvmeController", strings.Replace(controller("").request, `"physical_function": 0`, `"physical_function": 1`, 1)})
	r.refused(codes.AlreadyExists, namespace("rn1", ""))
	r.refused(codes.NotFound, named("GetNvmeNamespace", namespaceName))
	if all := r.volumes(); len(all) != 1 || all[0].Device != "pf0vf0" || all[0].Limits.GetTotalIops() != 0 {
		t.Fatalf("the volumes are %v", all)
	}

	r.do(namespace("rn2", ""))
	_, err := r.Control.DetachVolume(t.Context(), &npidv1.DetachVolumeRequest{VolumeId: r.IDs[1].String()})
	must(t, err)
	r.Restart()
	r.do(callf("UpdateNvmeRemoteController", `{"nvme_remote_controller": {"name": %q, "multipath": "NVME_MULTIPATH_MULTIPATH"}}`, remoteName))
	r.says(named("GetNvmeNamespace", namespaceName), "STATE_DISABLED")
	r.says(namespace("rn2", ""), "STATE_ENABLED")

	// The same volume in the same place is no longer OPI's once another API has attached it.
	_, err = r.Control.DetachVolume(t.Context(), &npidv1.DetachVolumeRequest{VolumeId: r.IDs[1].String()})
	must(t, err)
	r.Create(daemontest.Function(1), r.Volume(1))
	r.do(teardown[0])
	r.refused(codes.FailedPrecondition, teardown[5])
	if all := r.volumes(); len(all) != 2 {
		t.Errorf("the volumes are %v", all)
	}
}

func TestVolumeCannotMoveFromUnderItsResources(t *testing.T) {
	r := start(t)
	r.do(r.drive()...)
	_, err := r.Control.MoveVolume(t.Context(), &npidv1.MoveVolumeRequest{VolumeId: r.IDs[0].String(), Destination: r.Volume(1)})
	if status.Code(err) != codes.FailedPrecondition || !strings.Contains(err.Error(), namespaceName) {
		t.Errorf("got %v", err)
	}
}

func TestUpdates(t *testing.T) {
	r := newRig(t)
	twoPorts, err := target.Start(target.Config{Listen: []string{"127.0.0.1:0", "127.0.0.1:0"}, Namespaces: []target.Namespace{{Bytes: 1 << 20}}})
	must(t, err)
	r.Target.Close()
	r.Target = twoPorts
	r.Start()
	r.do(r.drive()...)
	second := twoPorts.Ports[1].Addr().String()
	r.do(r.pathTo(second, "r", "second"), teardown[3],
		callf("UpdateNvmeRemoteController", `{"nvme_remote_controller": {"name": %q, "multipath": "NVME_MULTIPATH_MULTIPATH"}}`, remoteName),
		callf("UpdateQosVolume", `{"qos_volume": {"name": "qosVolumes/q", "limits": {"max": {"rd_bandwidth_mbs": 2}}}, "update_mask": "limits.max.rdBandwidthMbs"}`),
		callf("UpdateNvmeController", `{"nvme_controller": {"name": %q, "spec": {"max_limit": {"wr_iops_kiops": 9}}}, "update_mask": "spec.maxLimit"}`, controllerName),
		callf("UpdateNvmeNamespace", `{"nvme_namespace": %s}`, r.do(named("GetNvmeNamespace", namespaceName))),
		callf("UpdateEncryptedVolume", `{"encrypted_volume": %s, "update_mask": "cipher"}`, r.do(named("GetEncryptedVolume", "encryptedVolumes/e"))))
	r.refused(codes.Unimplemented,
		callf("UpdateNvmeRemoteController", `{"nvme_remote_controller": {"name": %q, "tcp": {"hdgst": true}}}`, remoteName),
		callf("UpdateNvmeNamespace", `{"nvme_namespace": {"name": %q, "spec": {"volume_name_ref": "rn1", "host_nsid": 5}}}`, namespaceName))
	r.hasDrive()
	v := r.volumes()[0]
	if c := v.Spec.Connection; !slices.Equal(c.Paths, []string{second}) || c.Multipath != npidv1.MultipathPolicy_MULTIPATH_POLICY_ROUND_ROBIN ||
		v.Limits.GetReadBytesPerSecond() != 2<<20 || r.devices()[0].Limits.GetWriteIops() != 9000 {
		t.Errorf("got %v on %v", v, r.devices())
	}
	if reply := r.do(named("GetNvmeRemoteController", remoteName)); strings.Contains(reply, "hdgst") {
		t.Errorf("a refused update stayed: %s", reply)
	}
	r.do(teardown[2])
	if limits := r.volumes()[0].Limits; limits.GetTotalIops() != 0 {
		t.Errorf("the limits stayed: %v", limits)
	}
}

func TestRefusals(t *testing.T) {
	r := start(t)
	r.refused(codes.Unimplemented, subsystem(`, "psk": "`+psk+`"`), subsystem(`, "max_namespaces": 65`), remote("r", `, "queue_size": 8`), remote("r", `, "io_queues_count": 8`))
	r.refused(codes.NotFound, controller(""), r.path("r"), teardown[0], call{"UpdateQosVolume", `{"qos_volume": {"name": "qosVolumes/q"}}`})
	r.do(subsystem(""), remote("r", ""), r.path("r"), callf("DeleteQosVolume", `{"name": "qosVolumes/q", "allow_missing": true}`))
	r.refused(codes.Unimplemented, controller(`, "min_limit": {"rd_bandwidth_mbs": 1}`), controller(`, "sqes": 7`), namespace("rn1", `, "host_nsid": 65`),
		limited("rn1", `{"min": {"rw_iops_kiops": 1}}`), named("ResetNvmeRemoteController", remoteName), named("StatsNvmePath", pathName),
		call{"CreateEncryptedVolume", strings.Replace(encrypted("rn1", key).request, "XTS", "CBC", 1)}, call{"CreateNullVolume", "{}"})
	r.refused(codes.InvalidArgument, encrypted("rn1", psk), limited("rn1", `{"max": {"rw_iops_kiops": -1}}`), limited("q", threeKIOPS), remote("a/b", ""),
		remote("t", `, "tcp": {"psk": "`+key+`"}`), namespace("rn1", `, "uuid": "x"`), named("GetQosVolume", subsystemName), call{"ListQosVolumes", `{"page_size": -1}`},
		callf("UpdateNvmeSubsystem", `{"nvme_subsystem": {"name": %q}, "update_mask": "nothing"}`, subsystemName))
	r.refused(codes.NotFound, namespace("Malloc0", ""), namespace("rn3", ""), namespace(uuid.NewString(), ""), call{"ListQosVolumes", `{"page_token": "abcd"}`})
	r.refused(codes.AlreadyExists, subsystem(`, "serial_number": "other"`), r.pathTo(r.Target.Address(), "r", "again"))

	for collection, method := range map[string]string{"nvme_controller": "NvmeController", "nvme_namespace": "NvmeNamespace"} {
		r.refused(codes.InvalidArgument, callf("Create"+method, `{"parent": %q, %q: {}}`, subsystemName, collection), callf("Create"+method, `{"parent": %q}`, subsystemName))
	}
	for collection, method := range map[string]string{
		"nvme_subsystem": "NvmeSubsystem", "virtio_blk": "VirtioBlk", "nvme_remote_controller": "NvmeRemoteController",
		"encrypted_volume": "EncryptedVolume", "qos_volume": "QosVolume",
	} {
		r.refused(codes.InvalidArgument, callf("Create"+method, `{%q: {}}`, collection), call{"Create" + method, "{}"}, call{"Update" + method, "{}"})
	}

	later := &pb.NvmeRemoteController{Multipath: pb.NvmeMultipath_NVME_MULTIPATH_DISABLE}
	later.ProtoReflect().SetUnknown([]byte{15 << 3, 1})
	_, err := pb.NewNvmeRemoteControllerServiceClient(r.Conn).CreateNvmeRemoteController(t.Context(), &pb.CreateNvmeRemoteControllerRequest{NvmeRemoteController: later})
	if status.Code(err) != codes.Unimplemented {
		t.Errorf("an unknown field: %v", err)
	}
}

func TestPSKIsNeverDroppedUnasked(t *testing.T) {
	r := newRig(t)
	r.Config.Volumes.AttachTimeout = time.Second // The target has no TLS.
	r.Start()
	r.do(remote("r", `, "tcp": {"psk": "`+psk+`"}`))
	r.do(callf("UpdateNvmeRemoteController", `{"nvme_remote_controller": %s}`, r.do(named("GetNvmeRemoteController", remoteName))))
	r.refused(codes.Unavailable, r.path("r"))
	r.Stop()
	r.Config.Volumes.AttachTimeout = daemontest.Patience
	r.Start()
	r.do(callf("UpdateNvmeRemoteController", `{"nvme_remote_controller": {"name": %q}, "update_mask": "tcp.psk"}`, remoteName), r.path("r"))
}

func TestLists(t *testing.T) {
	r := start(t)
	r.do(remote("c", ""), remote("r", ""), remote("a", ""), r.path("r"))
	var names []string
	for token, more := "", true; more; more = token != "" {
		var page struct {
			NvmeRemoteControllers []struct{ Name string }
			NextPageToken         string
		}
		must(t, json.Unmarshal([]byte(r.do(callf("ListNvmeRemoteControllers", `{"page_size": 2, "page_token": %q}`, token))), &page))
		names, token = append(names, fmt.Sprint(page.NvmeRemoteControllers)), page.NextPageToken
	}
	if want := []string{"[{nvmeRemoteControllers/a} {nvmeRemoteControllers/c}]", "[{nvmeRemoteControllers/r}]"}; !slices.Equal(names, want) {
		t.Errorf("the pages are %q", names)
	}
	r.says(callf("ListNvmeRemoteNamespaces", `{"parent": %q}`, remoteName), r.IDs[0].String())
	r.says(named("GetNvmeRemoteNamespace", remoteName+"/nvmeRemoteNamespaces/rn2"), r.IDs[1].String())
}

func TestVirtioBlk(t *testing.T) {
	r := start(t)
	r.do(remote("r", ""), limited("rn1", threeKIOPS), encrypted("rn1", key), callf("CreateVirtioBlk", `{"virtio_blk_id": "v",
		"virtio_blk": {"pcie_id": {"physical_function": 2}, "volume_name_ref": "rn1", "max_io_qps": 3, "max_limit": {"rd_iops_kiops": 1}}}`), r.path("r"))
	r.Restart()
	r.hasDrive()
	if d := r.devices()[0]; d.Name != "virtio2" || d.Spec.GetVirtioBlk().MaxQueues != 3 || d.Limits.GetReadIops() != 1000 {
		t.Errorf("the device is %v", d)
	}
	r.do(named("StatsVirtioBlk", "virtioBlks/v"), named("DeleteVirtioBlk", "virtioBlks/v"))
	if left := r.devices(); len(left) > 0 {
		t.Errorf("%v is left", left)
	}
}
