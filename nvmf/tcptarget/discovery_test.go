package tcptarget

import (
	"net/netip"
	"testing"
)

func TestWildcardPortIsListedAtTheAddressThatTheHostReached(t *testing.T) {
	for _, test := range []struct{ port, local, want string }{
		{"192.0.2.1:4420", "192.0.2.9", "192.0.2.1"},
		{"0.0.0.0:4420", "192.0.2.9", "192.0.2.9"},
		{"[::]:4420", "192.0.2.9", "192.0.2.9"},
		{"[::]:4420", "2001:db8::9", "2001:db8::9"},
		{"0.0.0.0:4420", "2001:db8::9", ""},
	} {
		port := Port{address: netip.MustParseAddrPort(test.port)}
		got := ""
		if address, reachable := port.seenFrom(netip.MustParseAddr(test.local)); reachable {
			got = address.String()
		}
		if got != test.want {
			t.Errorf("port %s from %s is listed as %q, want %q", test.port, test.local, got, test.want)
		}
	}
}
