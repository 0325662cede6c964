package workload

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestPercentilesAreWithinOnePercent(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		samples := rapid.SliceOfN(rapid.Int64Range(0, int64(time.Hour)), 1, 200).Draw(t, "samples")
		var whole, half histogram
		for i, sample := range samples {
			[]*histogram{&whole, &half}[i%2].add(time.Duration(sample))
		}
		whole.merge(&half)
		slices.Sort(samples)
		for _, share := range []float64{0.5, 0.9, 0.9999} {
			want := float64(samples[int(math.Ceil(share*float64(len(samples))))-1])
			if got := float64(whole.quantile(share)); math.Abs(got-want) > want/100 {
				t.Fatalf("quantile %v is %v, want %v", share, got, want)
			}
		}
	})
}
