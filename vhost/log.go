package vhost

import (
	"errors"
	"sync/atomic"
	"unsafe"
)

// dirtyLog has a bit for each page of the guest's memory (vhost-user, Migration).
type dirtyLog []byte

var errLogShort = errors.New("the dirty log does not cover the guest's memory, so a migration would lose data")

// mark comes after the write. It reports whether the log has room for it.
func (l dirtyLog) mark(address uint64, length int) bool {
	first, last := address/pageBytes, (address+uint64(length)-1)/pageBytes
	if last < first || last/8 >= uint64(len(l)) {
		return false
	}
	for page := first; page <= last; page = (page | 31) + 1 {
		count := min(last, page|31) - page + 1 // in this word
		atomic.OrUint32((*uint32)(unsafe.Pointer(&l[page/32*4])), (1<<count-1)<<(page%32))
	}
	return true
}

func (q *queue) logWrite(address uint64, length int) {
	if q.log != nil && !q.log.mark(address, length) {
		q.fail(errLogShort)
	}
}

func (q *queue) logUsed(offset, length int) {
	if q.logsUsed {
		q.logWrite(q.usedLog+uint64(offset), length)
	}
}

// awaitsLog is true between the start of a ring in a migrating VM and the message that brings the log.
func (q *queue) awaitsLog() bool { return q.features&featureLogAll != 0 && q.log == nil }
