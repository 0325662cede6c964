package accel

// Allotment is a part of a Pool that is set aside for one user, who can have it however full the pool is.
type Allotment struct {
	pool      *Pool
	bytes     int
	heldBytes int
}

// Allot sets aside bytes for the allotment's Get, and counts heldBytes of the caller's own memory as in use. It
// never refuses. Allotments take the pool past its limit only if together they are over three quarters of it.
func (p *Pool) Allot(bytes, heldBytes int) *Allotment {
	p.allottedBytes += bytes + heldBytes
	p.allottedUsedBytes += heldBytes
	p.own(heldBytes)
	p.use(heldBytes)
	return &Allotment{pool: p, bytes: bytes, heldBytes: heldBytes}
}

// Get is like Pool.Get, but never fails. The caller keeps within the bytes that it set aside.
func (a *Allotment) Get(size int) []byte {
	buffer := a.pool.take(size)
	a.pool.allottedUsedBytes += cap(buffer)
	return buffer
}

// Put takes back a buffer from Get, even after Close.
func (a *Allotment) Put(buffer []byte) {
	a.pool.allottedUsedBytes -= cap(buffer)
	a.pool.Put(buffer)
}

// Close undoes Allot.
func (a *Allotment) Close() {
	a.pool.allottedBytes -= a.bytes + a.heldBytes
	a.pool.allottedUsedBytes -= a.heldBytes
	a.pool.Unreserve(a.heldBytes)
	a.bytes, a.heldBytes = 0, 0
}

// commonLimit is the size of the part of the pool that is not allotted.
func (p *Pool) commonLimit() int {
	return max(p.limitBytes-p.allottedBytes, p.limitBytes/4, MaxBufferBytes/2)
}

func (p *Pool) commonUsed() int { return p.stats.UsedBytes - p.allottedUsedBytes }

// HasSpare reports whether size more bytes would leave a quarter of the common part free. Ask it before taking, or
// keeping, a buffer that a slow peer could hold for long. Then the last quarter is always in motion.
func (p *Pool) HasSpare(size int) bool { return p.commonUsed()+size <= p.commonLimit()/4*3 }

// HasPlenty is HasSpare for half of the common part. It is for a user who can do without.
func (p *Pool) HasPlenty(size int) bool { return p.commonUsed()+size <= p.commonLimit()/2 }
