package vhost

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/faulttest"
)

// Nothing touches the area, so the machine needs no free huge page.
func TestAnAreaInPartOfAHugePageCanBeUnmapped(t *testing.T) {
	if !faulttest.BusErrorsHaveAddresses(t) {
		t.Skip("qemu-user cannot map huge pages")
	}
	fd, err := unix.MemfdCreate("log", unix.MFD_CLOEXEC|unix.MFD_HUGETLB)
	if err != nil {
		t.Skipf("the kernel has no hugetlbfs: %v", err)
	}
	defer closeAll(fd)
	var fs unix.Statfs_t
	must(t, unix.Fstatfs(fd, &fs))
	must(t, unix.Ftruncate(fd, fs.Bsize))
	mapped, err := mapArea(fd, area{size: logBytes, offset: 8})
	must(t, err)
	if len(mapped.bytes) != logBytes {
		t.Errorf("the area has %d bytes, want %d", len(mapped.bytes), logBytes)
	}
	must(t, unix.Munmap(mapped.mapping))
}
