package importer

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// params has the parameters of every SPDK method that is carried.
type params struct {
	Name, Path, NQN, Host, Cipher, Key, Key2, Opname, Module, Ctrlr string

	TweakMode    string `json:"tweak_mode"`
	BaseBdevName string `json:"base_bdev_name"`
	KeyName      string `json:"key_name"`
	DevName      string `json:"dev_name"`
	Readonly     bool

	transportID
	Subnqn, Hostnqn, Hostaddr, PSK string
	Hdgst, Ddgst                   bool
	DHCHAPKey                      string `json:"dhchap_key"`
	DHCHAPCtrlrKey                 string `json:"dhchap_ctrlr_key"`
	multipathPolicy
	MultipathOpts multipathPolicy `json:"multipath_opts"`

	IOPS      uint64 `json:"rw_ios_per_sec"`
	TotalMiBs uint64 `json:"rw_mbytes_per_sec"`
	ReadMiBs  uint64 `json:"r_mbytes_per_sec"`
	WriteMiBs uint64 `json:"w_mbytes_per_sec"`

	SerialNumber  string      `json:"serial_number"`
	AllowAnyHost  bool        `json:"allow_any_host"`
	SecureChannel bool        `json:"secure_channel"`
	ListenAddress transportID `json:"listen_address"`
	Namespace     struct {
		NSID          uint32
		UUID          string
		BdevName      string `json:"bdev_name"`
		NoAutoVisible bool   `json:"no_auto_visible"`
	}
}

type transportID struct{ Trtype, Traddr, Trsvcid string }

type multipathPolicy struct{ Policy, Selector string }

var carriedMethods = strings.Fields(`
	keyring_file_add_key accel_crypto_key_create accel_assign_opc
	bdev_nvme_attach_controller bdev_nvme_start_discovery bdev_nvme_set_multipath_policy bdev_crypto_create bdev_set_qos_limit
	nvmf_create_subsystem nvmf_subsystem_add_host nvmf_subsystem_add_listener nvmf_subsystem_add_ns vhost_create_blk_controller`)

// spdk is a saved configuration.
type spdk struct {
	*Result
	calls  map[string][]params // by method; without parameters if it is not carried
	layout npidv1.TweakLayout
	used   map[string]bool // the controllers that lead to a volume
}

// SPDK imports what its save_config wrote. layout, if set, is that of every encrypted volume.
func (r *Result) SPDK(text []byte, layout npidv1.TweakLayout) error {
	var saved struct {
		Subsystems []struct {
			Config []struct {
				Method string
				Params json.RawMessage
			}
		}
	}
	if err := decodeJSON(text, &saved); err != nil {
		return err
	}
	if saved.Subsystems == nil {
		return errors.New(`it has no "subsystems", so it is not from SPDK's save_config`)
	}
	s := &spdk{Result: r, calls: map[string][]params{}, layout: layout, used: map[string]bool{}}
	for _, subsystem := range saved.Subsystems {
		for _, call := range subsystem.Config {
			var p params
			if slices.Contains(carriedMethods, call.Method) {
				if err := json.Unmarshal(call.Params, &p); err != nil {
					return fmt.Errorf("the parameters of %s: %w", call.Method, err)
				}
			}
			s.calls[call.Method] = append(s.calls[call.Method], p)
		}
	}
	for _, subsystem := range s.calls["nvmf_create_subsystem"] {
		s.addSubsystem(subsystem)
	}
	for i, controller := range s.calls["vhost_create_blk_controller"] {
		s.addVirtio(uint32(i), controller)
	}
	s.noteTheRest()
	return nil
}

func (s *spdk) where(method string, matches func(params) bool) []params {
	return slices.DeleteFunc(slices.Clone(s.calls[method]), func(p params) bool { return !matches(p) })
}

func (s *spdk) named(method, name string) []params {
	return s.where(method, func(p params) bool { return p.Name == name })
}

func (s *spdk) noteTheRest() {
	for _, c := range slices.Concat(s.calls["bdev_nvme_attach_controller"], s.calls["bdev_nvme_start_discovery"]) {
		if !s.used[c.Name] {
			s.notef("controller %s is not carried, since no volume of it is; `npictl discover` lists a target's volumes", c.Name)
		}
	}
	rest := slices.DeleteFunc(slices.Sorted(maps.Keys(s.calls)), func(method string) bool { return slices.Contains(carriedMethods, method) })
	if len(rest) > 0 {
		s.notef("these methods are not carried: %s", strings.Join(rest, ", "))
	}
	if len(s.used) > 0 {
		s.notef("timeouts, queue counts and model numbers are not carried; npid's own apply")
	}
}
