package npictl

import (
	"encoding/xml"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/qmp"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var virtioForm = regexp.MustCompile(`^virtio(0|[1-9]\d{0,8})$`)

// virtioSpec takes the flags that a virtio-blk device shares with a PCIe function, and refuses the others.
func virtioSpec(number string, pcie *npidv1.PcieSpec, tcp *npidv1.TcpSpec) (*npidv1.DeviceSpec, error) {
	shared := &npidv1.PcieSpec{MaxQueues: pcie.GetMaxQueues(), Owner: pcie.GetOwner(), Group: pcie.GetGroup()}
	if proto.Size(tcp) > 0 || !proto.Equal(pcie, shared) {
		return nil, usagef("a virtio-blk device takes only --max-queues, --owner, --group, --serial and --label")
	}
	id, _ := strconv.Atoi(number)
	virtio := &npidv1.VirtioBlkSpec{PhysicalId: uint32(id), MaxQueues: shared.MaxQueues, Owner: shared.Owner, Group: shared.Group}
	return &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: virtio}}, nil
}

func virtioArguments(d *npidv1.Device) string {
	words := qmp.VirtioArguments(qmp.DriveID(d.GetName()), d.GetPath(), d.GetSpec().GetVirtioBlk().GetMaxQueues())
	return fmt.Sprintf("%s '%s' \\\n%s %s", words[0], strings.ReplaceAll(words[1], "'", `'\''`), words[2], words[3])
}

func virtioElements(d *npidv1.Device) string {
	var path strings.Builder
	_ = xml.EscapeText(&path, []byte(d.GetPath())) // A Builder cannot fail.
	spec, letters := d.GetSpec().GetVirtioBlk(), ""
	for n := spec.GetPhysicalId() + 1; n > 0; n = (n - 1) / 26 {
		letters = string(rune('a'+(n-1)%26)) + letters
	}
	return fmt.Sprintf(`<devices>
  <disk type='vhostuser' device='disk'>
    <driver name='qemu' type='raw' queues='%d'/>
    <source type='unix' path='%s'>
      <reconnect enabled='yes' timeout='1'/>
    </source>
    <target dev='vd%s' bus='virtio'/>
  </disk>
</devices>`, spec.GetMaxQueues(), path.String(), letters)
}
