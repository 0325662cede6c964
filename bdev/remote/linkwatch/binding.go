// Package linkwatch ties paths to the local network. It binds sockets to an interface or address, reports at once
// when the link or route to a target goes or returns, and sets up a storage port. Only the last needs privileges.
//
// It knows the local links, addresses and routes, and sends nothing. A failure
// further away shows only as silence on the connection.
package linkwatch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrDown is wrapped by every error that says why a target cannot be reached.
var ErrDown = errors.New("the network path to the target is down")

// Binding is the local end of a path. Its zero value leaves all to the routing table.
type Binding struct {
	Interface string
	Source    netip.Addr
}

// DialContext connects from the binding. It has net.Dialer's signature.
func (b Binding) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return b.Dialer(nil).DialContext(ctx, network, address)
}

// Dialer connects from the binding. It first tells announce, unless that is nil, each address that it tries.
func (b Binding) Dialer(announce func(netip.AddrPort)) *net.Dialer {
	var d net.Dialer
	if b.Source.IsValid() {
		d.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(b.Source, 0))
	}
	d.Control = func(_, address string, socket syscall.RawConn) error {
		if target, err := netip.ParseAddrPort(address); err == nil && announce != nil {
			announce(target)
		}
		if b.Interface == "" {
			return nil
		}
		return b.bindToInterface(socket)
	}
	return &d
}

func (b Binding) bindToInterface(socket syscall.RawConn) error {
	var bindErr error
	if err := socket.Control(func(fd uintptr) { bindErr = unix.BindToDevice(int(fd), b.Interface) }); err != nil {
		return err
	}
	if bindErr != nil {
		return fmt.Errorf("bind to interface %s: %w", b.Interface, bindErr)
	}
	return nil
}

// Reach returns an error that wraps ErrDown if the kernel has no working link and route from the binding to
// target. It returns nil when the kernel cannot be asked, so that a failed query never closes a working
// connection.
func (b Binding) Reach(target netip.Addr) error {
	target = target.Unmap()
	var query netlink.RouteGetOptions
	if name := b.outgoing(target); name != "" {
		link, err := netlink.LinkByName(name)
		if errors.As(err, new(netlink.LinkNotFoundError)) {
			return down("there is no interface %s", name)
		} else if err != nil {
			return nil
		}
		if err := carrier(link); err != nil {
			return err
		}
		query.OifIndex = link.Attrs().Index
	}
	if b.Source.IsValid() && !b.Source.IsUnspecified() {
		query.SrcAddr = b.Source.Unmap().AsSlice()
		if err := checkSource(query.SrcAddr); err != nil {
			return err
		}
	}
	return checkRoute(target, &query)
}

// outgoing names the interface that traffic must leave by, if any.
func (b Binding) outgoing(target netip.Addr) string {
	if b.Interface != "" {
		return b.Interface
	}
	if zone := target.Zone(); zone != "" && (zone[0] < '0' || zone[0] > '9') {
		return zone
	}
	return ""
}

// checkSource looks at the link that holds the source address. When that link
// dies, a default route may still lead out, but no reply can come back.
func checkSource(source net.IP) error {
	if source.IsLoopback() {
		return nil
	}
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil
	}
	result := down("no interface has the source address %s", source)
	for _, addr := range addrs {
		if !addr.IP.Equal(source) {
			continue
		}
		if addr.Flags&unix.IFA_F_TENTATIVE != 0 {
			result = down("the source address %s is not ready", source)
		} else if result = carrierOf(addr.LinkIndex); result == nil {
			break
		}
	}
	return result
}

func checkRoute(target netip.Addr, query *netlink.RouteGetOptions) error {
	routes, err := netlink.RouteGetWithOptions(target.AsSlice(), query)
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
		return down("there is no route to %s", target)
	}
	if err != nil || len(routes) == 0 {
		return nil
	}
	// A route outlives its link's carrier.
	return carrierOf(routes[0].LinkIndex)
}

func carrierOf(index int) error {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return nil // if it has just gone, an event follows
	}
	return carrier(link)
}

func carrier(link netlink.Link) error {
	switch attrs := link.Attrs(); {
	case attrs.RawFlags&unix.IFF_UP == 0:
		return down("interface %s is down", attrs.Name)
	case attrs.RawFlags&unix.IFF_LOWER_UP == 0:
		return down("interface %s has no carrier", attrs.Name)
	}
	return nil
}

func down(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDown, fmt.Sprintf(format, args...))
}
