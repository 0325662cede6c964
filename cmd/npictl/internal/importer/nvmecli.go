package importer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/cmd/npictl/internal/fleet"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Discover lists what a connection, with its secrets, leads to.
type Discover func(*npidv1.Connection) ([]*npidv1.RemoteSubsystem, error)

// port is one controller that nvme-cli would connect to. Its options have the names that they have in config.json.
type port struct {
	from    string // where it was written
	options map[string]string
}

func (p port) on(name string) bool { return p.options[name] == "true" }

var carriedOptions = strings.Fields(`transport traddr trsvcid nqn hostnqn hostid hdr_digest data_digest dhchap_key dhchap_ctrl_key
	tls tls_key tls_key_identity discovery persistent`)

// NVMeCLI imports the files of nvme-cli's folder. They name no volumes, so it asks the targets.
func (r *Result) NVMeCLI(read func(name string) ([]byte, error), discover Discover) error {
	ports, err := readPorts(read)
	if err != nil {
		return err
	}
	var connections []*npidv1.Connection
	for _, p := range ports {
		c := r.connectionTo(p)
		if c == nil {
			continue
		}
		if at := slices.IndexFunc(connections, func(other *npidv1.Connection) bool { return sameButForAddresses(c, other) }); at >= 0 {
			connections[at].Paths, connections[at].Discovery = union(connections[at].Paths, c.Paths), union(connections[at].Discovery, c.Discovery)
		} else {
			connections = append(connections, c)
		}
	}
	slices.SortStableFunc(connections, func(a, b *npidv1.Connection) int { return cmp.Compare(len(b.Subnqn), len(a.Subnqn)) }) // A subsystem's own settings win.
	taken := map[string]bool{}
	for _, c := range connections {
		subsystems, err := discover(c)
		if err != nil {
			r.notef("the volumes at %s are not carried: %v", strings.Join(slices.Concat(c.Paths, c.Discovery), ", "), err)
		}
		for _, subsystem := range subsystems {
			if subsystem.Error != "" {
				r.notef("%s is not carried: %s", subsystem.Nqn, subsystem.Error)
			} else if !taken[subsystem.Nqn] {
				taken[subsystem.Nqn] = true
				r.addRemote(subsystem, c)
			}
		}
	}
	return nil
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

func sameButForAddresses(a, b *npidv1.Connection) bool {
	a = proto.CloneOf(a)
	a.Paths, a.Discovery = b.Paths, b.Discovery
	return proto.Equal(a, b)
}

// connectionTo returns nil, with a note, for a port that cannot be carried.
func (r *Result) connectionTo(p port) *npidv1.Connection {
	o := p.options
	switch {
	case !strings.EqualFold(o["transport"], "tcp") || o["traddr"] == "":
		r.notef("%s is not carried: it needs the transport tcp, and an address", p.from)
		return nil
	case p.on("concat"):
		r.notef("%s is not carried: npid does not make a TLS key from authentication", p.from)
		return nil
	case (p.on("tls") || o["tls_key"] != "") && !strings.HasPrefix(o["tls_key"], "NVMeTLSkey-"):
		r.notef("%s is not carried: its TLS key is in the kernel's keyring; `nvme tls-key --export` lists those", p.from)
		return nil
	}
	rest := slices.DeleteFunc(slices.Sorted(maps.Keys(o)), func(name string) bool { return slices.Contains(carriedOptions, name) })
	if len(rest) > 0 {
		r.notef("%s: these options are not carried: %s", p.from, strings.Join(rest, ", "))
	}
	if id := strings.ToLower(o["hostid"]); id != "" && !strings.HasSuffix(strings.ToLower(o["hostnqn"]), ":uuid:"+id) {
		r.notef("the host id %s is not carried: npid takes the UUID in the host NQN, or derives one from it", id)
	}
	if o["hostnqn"] == "" {
		r.notef("there is no host NQN, so the daemon's own is used, and targets must allow that")
	}
	c := &npidv1.Connection{Hostnqn: o["hostnqn"], HeaderDigest: new(p.on("hdr_digest")), DataDigest: new(p.on("data_digest"))}
	if at := []string{address(o["traddr"], o["trsvcid"])}; p.on("discovery") || cmp.Or(o["nqn"], nvme.DiscoveryNQN) == nvme.DiscoveryNQN {
		c.Discovery = at
	} else {
		c.Paths, c.Subnqn = at, o["nqn"]
	}
	if o["dhchap_key"] != "" || o["dhchap_ctrl_key"] != "" {
		c.Authentication = &npidv1.Authentication{HostSecret: o["dhchap_key"], ControllerSecret: o["dhchap_ctrl_key"]}
	}
	if o["tls_key"] != "" {
		c.Tls = &npidv1.Tls{Key: o["tls_key"], Identity: o["tls_key_identity"]}
	}
	return c
}

// addRemote makes one drive of a subsystem, as the host had it.
func (r *Result) addRemote(subsystem *npidv1.RemoteSubsystem, c *npidv1.Connection) {
	c = proto.CloneOf(c)
	c.Subnqn = subsystem.Nqn
	secrets := map[string]*string{}
	if a := c.Authentication; a != nil {
		secrets[hostSecret], secrets[controllerSecret] = &a.HostSecret, &a.ControllerSecret
	}
	if c.Tls != nil {
		secrets[tlsKey] = &c.Tls.Key
	}
	d, files := r.addFunction(subsystem.Nqn), map[string]string{}
	for path, secret := range secrets {
		if *secret != "" {
			files[path], *secret = r.keep(subsystem.Nqn, path[strings.LastIndex(path, ".")+1:], *secret), ""
		}
	}
	for _, remote := range subsystem.Volumes {
		if remote.Error != "" {
			r.notef("namespace %d of %s is not carried: %s", remote.Nsid, subsystem.Nqn, remote.Error)
			continue
		}
		v := &fleet.Volume{Spec: &npidv1.VolumeSpec{Id: remote.Id, Connection: c}, SecretFiles: files}
		if remote.Nsid <= nvmf.MaxNamespaces {
			v.NSID = remote.Nsid
		}
		d.Volumes = append(d.Volumes, v)
	}
	r.notef("hosts will see npid's model, serial numbers and subsystem NQNs, and volumes that a target gains later are not attached by themselves")
}

// readPorts gives each port the host's NQN and id, unless it has its own.
func readPorts(read func(name string) ([]byte, error)) (ports []port, err error) {
	host, found := map[string]string{}, false
	for _, name := range []string{"hostnqn", "hostid", "config.json", "discovery.conf"} {
		text, err := read(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err == nil {
			text, err = asUTF8(text)
		}
		var more []port
		switch {
		case err != nil:
		case name == "config.json":
			more, err = parseConfigJSON(text)
			found = true
		case name == "discovery.conf":
			more, err = parseDiscoveryConf(string(text))
			found = true
		default:
			host[name], err = parseHostFile(string(text))
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		ports = append(ports, more...)
	}
	if !found {
		return nil, errors.New("it has neither discovery.conf nor config.json")
	}
	for _, p := range ports {
		for name, value := range host {
			p.options[name] = cmp.Or(p.options[name], value)
		}
	}
	return ports, nil
}
