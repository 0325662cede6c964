package npictl

import (
	"cmp"
	"slices"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// describeTraffic is empty for a path that is not live.
func describeTraffic(p *npidv1.Path) string {
	t := p.GetTraffic()
	if t == nil {
		return ""
	}
	took := t.GetLatency().AsDuration()
	return list(cmp.Or(when(t.GetInUse(), "in use"), "idle"), when(took > 0, "latency "+latency(took)),
		plural(t.GetOperations(), "command"), byteSize(t.GetBytes()), when(t.GetInFlight() > 0, count(uint64(t.GetInFlight()))+" in flight"))
}

// negotiated describes what the live paths agreed to, and names the paths if they differ.
func negotiated(v *npidv1.Volume, describe func(*npidv1.Negotiated) string) string {
	var kinds, byPath []string
	for _, p := range v.GetPaths() {
		if n := p.GetNegotiated(); n != nil {
			kinds, byPath = append(kinds, describe(n)), append(byPath, describe(n)+" on "+p.GetAddress())
		}
	}
	if kinds = slices.Compact(kinds); len(kinds) > 1 {
		return list(byPath...)
	}
	return cmp.Or(cmp.Or(kinds...), "unknown, since no path is live")
}

func onOff(on bool) string { return cmp.Or(when(on, "on"), "off") }

func describeDigests(v *npidv1.Volume) string {
	return negotiated(v, func(n *npidv1.Negotiated) string {
		return list("header "+onOff(n.GetHeaderDigest()), "data "+onOff(n.GetDataDigest()))
	})
}

func describeSecurity(v *npidv1.Volume) string {
	hasSecret := v.GetSpec().GetConnection().GetAuthentication() != nil
	return negotiated(v, func(n *npidv1.Negotiated) string {
		return cmp.Or(list(when(n.GetAuthenticated(), "DH-HMAC-CHAP"), when(n.GetTls(), "TLS")), "none") +
			when(hasSecret && !n.GetAuthenticated(), " (a secret is set, but the target did not ask for authentication)")
	})
}
