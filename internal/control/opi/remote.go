package opi

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"net"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/model"
	"github.com/npid-project/npid/nvme/auth"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var (
	remoteKind = kind{new(pb.NvmeRemoteController), []string{"multipath", "tcp"}, admitRemote}
	pathKind   = kind{new(pb.NvmePath), []string{"traddr", "fabrics.trsvcid", "fabrics.adrfam"}, admitPath}

	policies = map[pb.NvmeMultipath]npidv1.MultipathPolicy{
		pb.NvmeMultipath_NVME_MULTIPATH_DISABLE:   npidv1.MultipathPolicy_MULTIPATH_POLICY_FAILOVER,
		pb.NvmeMultipath_NVME_MULTIPATH_FAILOVER:  npidv1.MultipathPolicy_MULTIPATH_POLICY_FAILOVER,
		pb.NvmeMultipath_NVME_MULTIPATH_MULTIPATH: npidv1.MultipathPolicy_MULTIPATH_POLICY_ROUND_ROBIN,
	}
)

func admitRemote(s *Service, o, old *object) error {
	remote := o.message.(*pb.NvmeRemoteController)
	switch _, known := policies[remote.Multipath]; {
	case !known:
		return model.Invalidf("multipath", "want DISABLE, FAILOVER or MULTIPATH")
	case remote.IoQueuesCount != 0:
		return unimplemented("io_queues_count", "npid has a queue for each poller")
	case remote.QueueSize != 0:
		return unimplemented("queue_size", "it is set in the daemon's configuration")
	case len(remote.Tcp.GetPsk()) == 0:
		return nil
	}
	o.HasPSK, o.secrets.TLSKey, remote.Tcp.Psk = true, string(remote.Tcp.Psk), nil
	if _, err := auth.ParseTLSKey(o.secrets.TLSKey); err != nil {
		return model.Invalidf(pskField, "%v", err)
	}
	s.seal(o, old)
	return nil
}

// seal keeps the old bytes for the same secrets, so that a repeated call stores nothing.
func (s *Service) seal(o, old *object) {
	if old != nil && old.secrets == o.secrets {
		o.sealed = old.sealed
	} else {
		o.sealed = s.store.Seal(o.name, o.secrets)
	}
}

func admitPath(_ *Service, o, _ *object) error {
	p := o.message.(*pb.NvmePath)
	switch fabrics := p.Fabrics; {
	case p.Trtype == pb.NvmeTransportType_NVME_TRANSPORT_TYPE_UNSPECIFIED:
		return model.Invalidf("trtype", "is required")
	case p.Trtype != pb.NvmeTransportType_NVME_TRANSPORT_TYPE_TCP:
		return unimplemented("trtype", "npid reaches targets only over TCP")
	case fabrics.GetSubnqn() == "":
		return model.Invalidf("fabrics.subnqn", "is required")
	case fabrics.Trsvcid < 1 || fabrics.Trsvcid > math.MaxUint16:
		return model.Invalidf("fabrics.trsvcid", "want a port from 1 to %d", math.MaxUint16)
	case fabrics.SourceTraddr != "" || fabrics.SourceTrsvcid != 0:
		return unimplemented("fabrics.source_traddr", "a path has no source of its own; the daemon's configuration can give a target one")
	}
	if err := checkAddress("nvme_path", p.Traddr, p.Fabrics.Adrfam); err != nil {
		return err
	}
	return model.CheckNQNs("fabrics", p.Fabrics.Hostnqn, p.Fabrics.Subnqn)
}

func checkAddress(field, traddr string, family pb.NvmeAddressFamily) error {
	address, notIP := netip.ParseAddr(traddr)
	switch {
	case traddr == "":
		return model.Invalidf(field+".traddr", "is required")
	case family == pb.NvmeAddressFamily_NVME_ADDRESS_FAMILY_UNSPECIFIED:
	case family != pb.NvmeAddressFamily_NVME_ADDRESS_FAMILY_IPV4 && family != pb.NvmeAddressFamily_NVME_ADDRESS_FAMILY_IPV6:
		return unimplemented(field, "adrfam can only be IPv4 or IPv6")
	case notIP == nil && address.Is4() != (family == pb.NvmeAddressFamily_NVME_ADDRESS_FAMILY_IPV4):
		return model.Invalidf(field, "traddr is not of the family that adrfam names")
	}
	return nil
}

func addressOf(o *object) string {
	p := o.message.(*pb.NvmePath)
	return net.JoinHostPort(p.Traddr, strconv.FormatInt(p.Fabrics.Trsvcid, 10))
}

// checkPaths checks a remote controller's paths against it and each other.
func (p *plan) checkPaths(remote *pb.NvmeRemoteController) error {
	all := p.childrenOf(remote.Name, paths)
	if len(all) > 1 && remote.Multipath == pb.NvmeMultipath_NVME_MULTIPATH_DISABLE {
		return model.Errorf(model.FailedPrecondition, "%s can have only one path while multipath is disabled", remote.Name)
	}
	for i, o := range all {
		switch first, this := all[0].message.(*pb.NvmePath).Fabrics, o.message.(*pb.NvmePath).Fabrics; {
		case this.Subnqn != first.Subnqn:
			return model.Invalidf("fabrics.subnqn", "all paths of %s must lead to one subsystem", remote.Name)
		case this.Hostnqn != first.Hostnqn:
			return unimplemented("fabrics.hostnqn", "all paths of %s must have the same", remote.Name)
		case slices.ContainsFunc(all[:i], func(other *object) bool { return addressOf(other) == addressOf(o) }):
			return model.Errorf(model.AlreadyExists, "%s has a path to %s", remote.Name, addressOf(o))
		}
	}
	return nil
}

func (p *plan) connection(remote string) (*npidv1.Connection, error) {
	return connectionOf(p.live[remote], p.childrenOf(remote, paths))
}

// connectionOf needs at least one path.
func connectionOf(o *object, through []*object) (*npidv1.Connection, error) {
	remote, fabrics := o.message.(*pb.NvmeRemoteController), through[0].message.(*pb.NvmePath).Fabrics
	c := &npidv1.Connection{Subnqn: fabrics.Subnqn, Hostnqn: fabrics.Hostnqn, Multipath: policies[remote.Multipath]}
	for _, p := range through {
		c.Paths = append(c.Paths, addressOf(p))
	}
	if remote.Tcp != nil {
		c.HeaderDigest, c.DataDigest = new(remote.Tcp.Hdgst), new(remote.Tcp.Ddgst)
	}
	if o.HasPSK {
		if o.secrets.TLSKey == "" {
			return nil, model.Errorf(model.FailedPrecondition, "the stored PSK of %s cannot be read; update it", o.name)
		}
		c.Tls = &npidv1.Tls{Key: o.secrets.TLSKey}
	}
	return c, nil
}

// tryPath connects through a new or changed path. What it returns pins the objects that waited for one.
func (s *Service) tryPath(ctx context.Context, p *plan, o *object) (pinWaiting func(*plan, objects), err error) {
	remote, err := p.live.find("parent", rootOf(o.name), remotes)
	if err != nil {
		return nil, err
	}
	var volumes []*npidv1.RemoteVolume
	if old := p.live[o.name]; old == nil || !proto.Equal(old.message, o.message) {
		volumes, err = s.list(ctx, remote, []*object{o})
	}
	return func(p *plan, next objects) { p.pinWaiting(next, remote.name, volumes) }, err
}

// listRemoteNamespaces asks the target, and returns them in order of name.
func (s *Service) listRemoteNamespaces(ctx context.Context, parent string) (all []*pb.NvmeRemoteNamespace, err error) {
	p := s.plan.Load()
	remote, err := p.live.find("parent", parent, remotes)
	if err != nil {
		return nil, err
	}
	volumes, err := s.list(ctx, remote, p.childrenOf(parent, paths))
	for _, v := range volumes {
		var eui64 [8]byte
		_, _ = hex.Decode(eui64[:], []byte(v.Eui64)) // The model wrote it.
		all = append(all, &pb.NvmeRemoteNamespace{
			Name: path.Join(parent, remoteNamespaces, fmt.Sprint(path.Base(parent), "n", v.Nsid)),
			Nsid: int32(v.Nsid), Uuid: v.Uuid, Nguid: v.Nguid, Eui64: int64(binary.BigEndian.Uint64(eui64[:])),
		})
	}
	slices.SortFunc(all, func(a, b *pb.NvmeRemoteNamespace) int { return strings.Compare(a.Name, b.Name) })
	return all, err
}
