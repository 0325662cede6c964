package datapath

import "testing"

func TestHeapLimit(t *testing.T) {
	for _, c := range []struct {
		limitMiB, poolMiB, heapMiB int64
		fits                       bool
	}{{256, 32, 153, true}, {256, 64, 153, true}, {256, 128, 204, false}} {
		if heap, fits := heapLimit(c.limitMiB<<20, c.poolMiB<<20); heap>>20 != c.heapMiB || fits != c.fits {
			t.Errorf("%+v: got %d MiB, fits %v", c, heap>>20, fits)
		}
	}
}
