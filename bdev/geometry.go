package bdev

// Geometry is the sizes that a device's storage prefers, and the writes that it keeps whole. All are counts of
// blocks, and a zero states nothing. The names in brackets are those of Identify Namespace (NVMe 1.4, 5.15.2.1).
type Geometry struct {
	WriteGranularity      uint32 `json:"write_granularity,omitempty"`      // (NPWG)
	WriteAlignment        uint32 `json:"write_alignment,omitempty"`        // (NPWA)
	OptimalWrite          uint32 `json:"optimal_write,omitempty"`          // (NOWS)
	DeallocateGranularity uint32 `json:"deallocate_granularity,omitempty"` // (NPDG)
	DeallocateAlignment   uint32 `json:"deallocate_alignment,omitempty"`   // (NPDA)
	// IOBoundary is the spacing of the boundaries that a read or write had better not cross (NOIOB).
	IOBoundary uint32 `json:"io_boundary,omitempty"`

	// AtomicWrite is the longest write that a power failure cannot tear (NAWUPF), provided that it crosses no
	// multiple of AtomicBoundary (NABSPF).
	AtomicWrite    uint32 `json:"atomic_write,omitempty"`
	AtomicBoundary uint32 `json:"atomic_boundary,omitempty"`
}
