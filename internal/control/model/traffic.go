package model

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/npid-project/npid/bdev/remote"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func describeTraffic(t remote.PathTraffic) *npidv1.PathTraffic {
	return &npidv1.PathTraffic{
		Operations: t.Commands, Bytes: t.Bytes, InFlight: uint32(t.InFlight), Latency: durationpb.New(t.Latency), InUse: t.InUse, Slow: t.Slow,
	}
}

func describeNegotiated(n remote.Negotiated) *npidv1.Negotiated {
	return &npidv1.Negotiated{Authenticated: n.Authenticated, Tls: n.TLS, HeaderDigest: n.HeaderDigest, DataDigest: n.DataDigest}
}

func slowPathWarnings(paths []remote.PathStatus) (warnings []string) {
	for _, path := range paths {
		if t := path.Traffic; t.Slow {
			warnings = append(warnings, fmt.Sprintf("path %s is slow: it takes %v", describePath(path).Address, t.Latency.Round(time.Millisecond)))
		}
	}
	return warnings
}
