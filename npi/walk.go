package npi

import (
	"encoding/binary"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/nvme"
)

const (
	// sglSupport is Identify's SGLS: data blocks of any alignment, whose lengths add up exactly (NVMe 1.4, 5.15.2.2).
	sglSupport = 1

	// These two limits are ours. They bound the walk of a list that loops.
	maxExtents        = 256
	maxSGLDescriptors = 2 * maxExtents

	maxTransferPages = 32 // as in Identify's MDTS (NVMe 1.4, 5.15.2.2)
	prpBytes         = 8
)

// walker turns a command's data pointer into extents. It reads each list once, and may fault.
type walker struct {
	table   *hostmem.Table
	extents []accel.Extent
	left    int // bytes
}

func (w *walker) walk(command *nvme.Command, admin bool) nvme.Status {
	switch kind := command.Flags & nvme.FlagsPSDTMask; {
	case kind == 0:
		return w.prps(command.PRP1, command.PRP2)
	case admin || kind == nvme.FlagsPSDTMask: // On PCIe, admin commands use PRPs (NVMe 1.4, 4.2).
		return nvme.InvalidField
	default:
		return w.sgl(command.SGL())
	}
}

func (w *walker) add(address uint64, length int) {
	w.left -= length
	if n := len(w.extents); n > 0 && address != 0 {
		if last := &w.extents[n-1]; last.Address+uint64(last.Length) == address {
			last.Length += length
			return
		}
	}
	w.extents = append(w.extents, accel.Extent{Address: address, Length: length})
}

func restOfPage(address uint64) int { return nvme.PageBytes - int(address%nvme.PageBytes) }

// prps allows an offset, in whole dwords, only in the first page and in the pointer to the list (NVMe 1.4, 4.3).
func (w *walker) prps(first, second uint64) nvme.Status {
	if first%4 != 0 {
		return nvme.InvalidPRPOffset
	}
	w.add(first, min(w.left, restOfPage(first)))
	switch {
	case w.left == 0:
		return nvme.Success
	case w.left <= nvme.PageBytes:
		return w.addPage(second)
	case second%prpBytes != 0:
		return nvme.InvalidPRPOffset
	}
	return w.prpList(second)
}

func (w *walker) addPage(address uint64) nvme.Status {
	if address%nvme.PageBytes != 0 {
		return nvme.InvalidPRPOffset
	}
	w.add(address, min(w.left, nvme.PageBytes))
	return nvme.Success
}

// prpList reads a list. If more is to come, a page's last entry points to the next page of the list (NVMe 1.4, 4.3).
// No transfer is long enough to need that twice.
func (w *walker) prpList(address uint64) nvme.Status {
	var buffer [maxTransferPages * prpBytes]byte
	pages := (w.left + nvme.PageBytes - 1) / nvme.PageBytes
	list := buffer[:min(pages*prpBytes, restOfPage(address))]
	if !w.table.Read(list, address) {
		return nvme.DataTransferError
	}
	for ; len(list) > 0; list = list[prpBytes:] {
		entry := binary.LittleEndian.Uint64(list)
		if len(list) == prpBytes && w.left > nvme.PageBytes && entry%nvme.PageBytes == 0 {
			return w.prpList(entry)
		}
		if status := w.addPage(entry); status != nvme.Success {
			return status
		}
	}
	return nvme.Success
}

// sgl treats the command's descriptor as a segment of one. Only a segment's last
// descriptor may point to another segment, and the last segment has no such pointer (NVMe 1.4, 4.4).
func (w *walker) sgl(d nvme.SGLDescriptor) nvme.Status {
	var next, remaining uint64 // of the present segment
	inLastSegment := false
	for range maxSGLDescriptors {
		switch d.Type {
		case nvme.SGLDataBlock:
			if status := w.addDataBlock(d); status != nvme.Success {
				return status
			}
		case nvme.SGLSegment, nvme.SGLLastSegment:
			if remaining > 0 {
				return nvme.InvalidSGLCount
			}
			if inLastSegment || d.Length == 0 || d.Length%nvme.SGLDescriptorBytes != 0 || wraps(d) {
				return nvme.InvalidSGLSegment
			}
			next, remaining = d.Address, uint64(d.Length/nvme.SGLDescriptorBytes)
			inLastSegment = d.Type == nvme.SGLLastSegment
		default:
			return nvme.InvalidSGLType
		}
		if remaining == 0 {
			if w.left > 0 {
				return nvme.InvalidSGLLength
			}
			return nvme.Success
		}
		var raw [nvme.SGLDescriptorBytes]byte
		if !w.table.Read(raw[:], next) {
			return nvme.DataTransferError
		}
		d = nvme.SGLDescriptor{Address: binary.LittleEndian.Uint64(raw[:]), Length: binary.LittleEndian.Uint32(raw[8:]), Type: raw[15]}
		next, remaining = next+nvme.SGLDescriptorBytes, remaining-1
	}
	return nvme.InvalidSGLCount
}

func (w *walker) addDataBlock(d nvme.SGLDescriptor) nvme.Status {
	switch {
	case d.Length == 0:
	case int(d.Length) > w.left || wraps(d):
		return nvme.InvalidSGLLength
	case len(w.extents) == maxExtents:
		return nvme.InvalidSGLCount
	default:
		w.add(d.Address, int(d.Length))
	}
	return nvme.Success
}

func wraps(d nvme.SGLDescriptor) bool { return d.Address+uint64(d.Length)-1 < d.Address }
