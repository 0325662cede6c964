package prefetch

import (
	"os"
	"testing"

	"github.com/npid-project/npid/internal/faulttest"
)

func TestMemoryThatIsGoneCausesNoFault(t *testing.T) {
	page := os.Getpagesize()
	memory := faulttest.Map(t, 2*page)
	memory.Truncate(t, page)
	for _, write := range []bool{false, true} {
		for _, part := range [][]byte{nil, memory.Bytes[page-1:][:1], memory.Bytes[1:]} {
			if address := faulttest.Address(func() { Lines(part, write) }); address != 0 {
				t.Errorf("a prefetch of %d bytes faulted at %#x", len(part), address)
			}
		}
	}
}
