package npictl

import (
	"bytes"
	"errors"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const keyHex = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"

func TestAmounts(t *testing.T) {
	for step, cases := range map[float64]map[string]uint64{
		1000: {"0": 0, "None": 0, "500": 500, "20k": 20_000, "1.5M": 1_500_000},
		1024: {"4096": 4096, "64M": 64 << 20, "64MiB": 64 << 20, "64 MB/s": 64 << 20, "0.5g": 1 << 29},
	} {
		for text, want := range cases {
			if got, err := parseAmount(text, step); err != nil || got != want {
				t.Errorf("%q: %d, %v", text, got, err)
			}
		}
	}
	for _, bad := range []string{"", "-1", "0.2", "fast", "20MiB", "99999999T"} {
		if got, err := parseAmount(bad, 1000); err == nil {
			t.Errorf("%q gave %d", bad, got)
		}
	}
}

func TestPlaintextBeyondLoopbackMustBeAskedFor(t *testing.T) {
	for address, allowed := range map[string]bool{"127.0.0.1:1": true, "[::1]:1": true, "localhost:1": true, "192.0.2.1:1": false} {
		if _, err := new(connection).credentials("tcp", address); errors.As(err, new(usageError)) == allowed {
			t.Errorf("%s: %v", address, err)
		}
		if _, err := (&connection{plaintext: true}).credentials("tcp", address); err != nil {
			t.Errorf("%s, asked for: %v", address, err)
		}
	}
}

func TestTextFromTargetsCannotDriveTheTerminal(t *testing.T) {
	var out bytes.Buffer
	describeVolume(&npidv1.Volume{Subnqn: "nqn.\x1b[2J\nState: online"}).print(&out)
	if strings.Contains(out.String(), "\x1b") || strings.Contains(out.String(), "\nState") {
		t.Errorf("%q", &out)
	}
}

func TestRates(t *testing.T) {
	reading := func(uptime time.Duration, fast, slow uint64) *npidv1.GetStatsResponse {
		n := fast + slow
		return &npidv1.GetStatsResponse{
			Uptime:        durationpb.New(uptime),
			LatencyBounds: []*durationpb.Duration{durationpb.New(time.Millisecond), durationpb.New(time.Second)},
			Pollers:       []*npidv1.PollerStats{{Busy: durationpb.New(uptime / 4)}},
			Volumes: []*npidv1.VolumeStats{{VolumeId: "idle"}, {VolumeId: "busy", Read: &npidv1.OperationStats{
				Operations: n, Bytes: 512 * n, Latency: durationpb.New(time.Duration(n) * 7), LatencyCounts: []uint64{fast, slow, 0},
			}}},
		}
	}
	before := reading(10*time.Second, 1000, 500)
	for name, c := range map[string]struct {
		after *npidv1.GetStatsResponse
		p99   time.Duration
	}{
		"1% slow":        {reading(12*time.Second, 1198, 502), time.Millisecond},
		"2% slow":        {reading(12*time.Second, 1196, 504), time.Second},
		"attached again": {reading(12*time.Second, 200, 0), time.Millisecond},
		"restarted":      {reading(2*time.Second, 200, 0), time.Millisecond},
	} {
		r := ratesBetween(before, c.after)
		if want := (operationRates{100, 51200, 7, c.p99}); r.Volumes[0].Read != want || r.Pollers[0].Busy != 0.25 {
			t.Errorf("%s: %+v", name, r)
		}
	}
}

func FuzzUserInput(f *testing.F) {
	f.Add("1.5 MiB/s")
	f.Fuzz(func(t *testing.T, text string) {
		if n, err := parseAmount(text, 1024); err == nil && n == 0 && strings.ContainsAny(text, "123456789") && len(text) < 300 {
			t.Error("an amount above zero would remove the limit")
		}
	})
}
