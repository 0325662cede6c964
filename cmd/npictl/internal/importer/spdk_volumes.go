package importer

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/npid-project/npid/cmd/npictl/internal/fleet"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// namespaceName is how SPDK names a block device: its controller's name, "n", and the NSID.
var namespaceName = regexp.MustCompile(`^(.+)n(\d+)$`)

// volume follows a block device down to its target. It returns nil, with a note, if that cannot be carried.
func (s *spdk) volume(what, bdev, shownUUID string) *fleet.Volume {
	v := &fleet.Volume{Spec: new(npidv1.VolumeSpec), SecretFiles: map[string]string{}, Entry: fleet.Entry{Limits: new(npidv1.Limits)}}
	v.Comment = fmt.Sprintf("from %q", bdev)
	s.limit(v, bdev)
	crypto := s.named("bdev_crypto_create", bdev)
	if len(crypto) > 0 {
		bdev, shownUUID = crypto[0].BaseBdevName, "" // A crypto device has a UUID of its own.
		s.limit(v, bdev)
	}
	controller, err := s.connect(v, bdev, shownUUID)
	if err == nil && len(crypto) > 0 {
		err = s.encrypt(v, crypto[0])
	}
	if err != nil {
		s.notef("%s is not carried: %v", what, err)
		return nil
	}
	s.used[controller] = true
	return v
}

// limit keeps the lowest of each limit in a stack of block devices.
func (s *spdk) limit(v *fleet.Volume, bdev string) {
	for _, p := range s.named("bdev_set_qos_limit", bdev) {
		for limit, rate := range map[**uint64]uint64{
			&v.Limits.TotalIops: p.IOPS, &v.Limits.TotalBytesPerSecond: p.TotalMiBs << 20,
			&v.Limits.ReadBytesPerSecond: p.ReadMiBs << 20, &v.Limits.WriteBytesPerSecond: p.WriteMiBs << 20,
		} {
			if rate != 0 && (*limit == nil || rate < **limit) {
				*limit = &rate
			}
		}
	}
}

func (s *spdk) connect(v *fleet.Volume, bdev, shownUUID string) (controller string, err error) {
	parts := namespaceName.FindStringSubmatch(bdev)
	if parts == nil {
		return "", fmt.Errorf("%s is not a namespace of an NVMe/TCP target", bdev)
	}
	c := new(npidv1.Connection)
	v.Spec.Connection, v.Spec.Id = c, "nsid."+parts[2]
	paths, addresses := s.named("bdev_nvme_attach_controller", parts[1]), &c.Paths
	if len(paths) == 0 { // Discovery numbers its controllers in the order in which it finds them.
		paths, addresses = s.where("bdev_nvme_start_discovery", func(p params) bool {
			number, ok := strings.CutPrefix(parts[1], p.Name)
			return ok && strings.Trim(number, "0123456789") == ""
		}), &c.Discovery
		if v.Spec.Id = shownUUID; shownUUID == "" && len(paths) > 0 {
			return "", fmt.Errorf("%s came from discovery, and the file does not say which volume it is; find it with `npictl discover`", bdev)
		}
	}
	for _, path := range paths {
		if !strings.EqualFold(path.Trtype, "tcp") {
			s.notef("the %s path of %s to %s is not carried", path.Trtype, path.Name, path.Traddr)
			continue
		}
		if path.Hostaddr != "" {
			s.notef("the source address %s of %s is not carried; the routing table chooses one", path.Hostaddr, path.Name)
		}
		if *addresses = append(*addresses, address(path.Traddr, path.Trsvcid)); controller == "" {
			controller, err = path.Name, s.copySettings(v, path, bdev)
		}
	}
	if controller == "" {
		return "", fmt.Errorf("%s is not a namespace of an NVMe/TCP target", bdev)
	}
	return controller, err
}

// copySettings takes a volume's settings from its first path.
func (s *spdk) copySettings(v *fleet.Volume, path params, bdev string) error {
	c := v.Spec.Connection
	c.Hostnqn, c.HeaderDigest, c.DataDigest = path.Hostnqn, &path.Hdgst, &path.Ddgst
	if len(c.Paths) > 0 {
		c.Subnqn = path.Subnqn
	}
	policy := path.MultipathOpts
	for _, p := range s.named("bdev_nvme_set_multipath_policy", bdev) {
		policy = p.multipathPolicy
	}
	switch {
	case policy.Policy != "active_active":
		c.Multipath = npidv1.MultipathPolicy_MULTIPATH_POLICY_FAILOVER
	case policy.Selector == "queue_depth":
		c.Multipath = npidv1.MultipathPolicy_MULTIPATH_POLICY_LEAST_QUEUE_DEPTH
	default:
		c.Multipath = npidv1.MultipathPolicy_MULTIPATH_POLICY_ROUND_ROBIN
	}
	if path.DHCHAPKey != "" {
		c.Authentication = new(npidv1.Authentication)
	}
	if path.PSK != "" {
		c.Tls = new(npidv1.Tls)
	}
	for _, secret := range [][2]string{{hostSecret, path.DHCHAPKey}, {controllerSecret, path.DHCHAPCtrlrKey}, {tlsKey, path.PSK}} {
		if files := s.named("keyring_file_add_key", secret[1]); len(files) > 0 {
			v.SecretFiles[secret[0]] = files[0].Path
		} else if secret[1] != "" {
			return fmt.Errorf("a key of controller %s is in no file of the keyring", path.Name)
		}
	}
	return nil
}

var tweakModes = map[string]npidv1.TweakLayout{
	"JOIN_NEG_LBA_WITH_LBA": npidv1.TweakLayout_TWEAK_LAYOUT_JOIN_NEG_LBA,
	"INCR_512_FULL_LBA":     npidv1.TweakLayout_TWEAK_LAYOUT_INCR_512_FULL_LBA,
	"INCR_512_UPPER_LBA":    npidv1.TweakLayout_TWEAK_LAYOUT_INCR_512_UPPER_LBA,
}

func (s *spdk) encrypt(v *fleet.Volume, crypto params) error {
	keys := s.named("accel_crypto_key_create", crypto.KeyName)
	if len(keys) == 0 {
		return fmt.Errorf("the file lacks the key of %s", crypto.Name)
	}
	key := keys[0]
	if key.Cipher != "AES_XTS" {
		return fmt.Errorf("%s uses %s, and npid has only AES-XTS", crypto.Name, key.Cipher)
	}
	layout := cmp.Or(s.layout, tweakModes[key.TweakMode])
	if layout == 0 && cmp.Or(key.TweakMode, "SIMPLE_LBA") == "SIMPLE_LBA" && s.encryptsInSoftware() {
		layout = npidv1.TweakLayout_TWEAK_LAYOUT_SPDK_SOFTWARE
	}
	if layout == 0 {
		return errors.New("its tweak layout depends on an engine other than SPDK's software one; find it out, and give --layout")
	}
	v.Spec.Encryption = &npidv1.Encryption{Layout: layout}
	v.SecretFiles[dataKey] = s.keep(key.Name, "key", key.Key+key.Key2)
	s.notef("hosts will see an encrypted volume under its target's UUID, not that of SPDK's crypto device")
	s.notef("the wrong tweak layout gives noise without an error: read each encrypted volume, with read_only, before a host writes")
	return nil
}

// encryptsInSoftware reports whether no other engine is assigned, or enabled and so preferred.
func (s *spdk) encryptsInSoftware() bool {
	if assigned := s.where("accel_assign_opc", func(p params) bool { return p.Opname == "encrypt" }); len(assigned) > 0 {
		return assigned[len(assigned)-1].Module == "software"
	}
	withoutCiphers := []string{"dsa_scan_accel_module", "iaa_scan_accel_module", "ioat_scan_accel_module", "compressdev_scan_accel_module"}
	for method := range s.calls {
		if strings.HasSuffix(method, "_scan_accel_module") && !slices.Contains(withoutCiphers, method) {
			return false
		}
	}
	return true
}
