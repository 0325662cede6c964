package linkwatch

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Port is the wanted state of a storage interface.
type Port struct {
	Interface string
	// Addresses are added; those already there stay.
	Addresses []netip.Prefix
	// MTU is left alone if zero.
	MTU int
}

// SetUp applies the MTU and addresses and brings the interface up. It changes
// only what differs, so a port that is already right needs no privileges and a
// restart does not disturb it.
func (p Port) SetUp() error {
	err := p.apply()
	switch {
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("set up port %s: %w (this needs CAP_NET_ADMIN)", p.Interface, err)
	case err != nil:
		return fmt.Errorf("set up port %s: %w", p.Interface, err)
	}
	return nil
}

func (p Port) apply() error {
	link, err := netlink.LinkByName(p.Interface)
	if errors.As(err, new(netlink.LinkNotFoundError)) {
		return errors.New("there is no such interface; `ip link` lists them")
	} else if err != nil {
		return err
	}
	if p.MTU != 0 && p.MTU != link.Attrs().MTU {
		if err := netlink.LinkSetMTU(link, p.MTU); err != nil {
			return fmt.Errorf("set MTU %d: %w", p.MTU, err)
		}
	}
	for _, prefix := range p.Addresses {
		if err := addAddress(link, prefix); err != nil {
			return fmt.Errorf("add address %s: %w", prefix, err)
		}
	}
	if link.Attrs().Flags&net.FlagUp != 0 {
		return nil
	}
	return netlink.LinkSetUp(link)
}

func addAddress(link netlink.Link, prefix netip.Prefix) error {
	want := netlink.Addr{IPNet: &net.IPNet{
		IP:   prefix.Addr().AsSlice(),
		Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()),
	}}
	if have, err := netlink.AddrList(link, netlink.FAMILY_ALL); err == nil && slices.ContainsFunc(have, want.Equal) {
		return nil
	}
	return netlink.AddrReplace(link, &want)
}
