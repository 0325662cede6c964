// Package nvme holds the layouts, opcodes and statuses of NVM Express 1.4 and
// NVMe over Fabrics 1.1. It does no I/O.
//
// Every layout is a struct whose fields lie in wire order, with reserved bytes as blank fields. Queue entries have
// their own allocation-free accessors; the larger structures go through [Marshal] and [Unmarshal]. Fabrics layouts
// cite the Base Specification 2.1, which now contains them.
package nvme
