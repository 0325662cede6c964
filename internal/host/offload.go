package host

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/npid-project/npid/nvme"
)

const (
	// offloadBytes is the range of one command: little enough to end in time under a low rate limit.
	offloadBytes = 4 << 20
	// stateLoads is how often a hash's state is loaded for one command. Each restart of the daemon can cost one.
	stateLoads = 100
	// npidBlockMapEffects is the entry of the effects log that shows npid's vendor commands.
	npidBlockMapEffects = 256 + int(nvme.OpBlockMap)
)

// Span is a range of bytes. Length 0 means all the rest.
type Span struct{ Offset, Length int64 }

// span returns s with its length, if it lies within the namespace.
func (ns *Namespace) span(s Span) (Span, error) {
	s.Length = cmp.Or(s.Length, ns.Bytes()-s.Offset)
	if s.Offset < 0 || s.Length < 0 || s.Length > ns.Bytes()-s.Offset {
		return s, fmt.Errorf("%d bytes at %d do not lie within the namespace's %d", max(s.Length, 0), s.Offset, ns.Bytes())
	}
	return s, nil
}

func (ns *Namespace) wholeBlocks(s Span) (Span, error) {
	if (s.Offset|s.Length)%int64(ns.BlockBytes) != 0 {
		return s, fmt.Errorf("offsets and lengths must be multiples of %d bytes, which is a block", ns.BlockBytes)
	}
	return ns.span(s)
}

// overSpan calls do with a command for each part of s, in order. A part of a block is described in CDW13.
func (d *Disk) overSpan(ctx context.Context, opcode uint8, s Span, do func(command nvme.Command, last bool) error) error {
	s, err := d.span(s)
	if err == nil && opcode != nvme.OpVerify {
		err = d.checkVendor(ctx)
	}
	if err != nil {
		return err
	}
	blockBytes := int64(d.BlockBytes)
	for at, end := s.Offset, s.Offset+s.Length; at < end; {
		skip := at % blockBytes
		next := min(at-skip+offloadBytes, end)
		trim := -next & (blockBytes - 1)
		command := d.Command(opcode, uint64(at/blockBytes), int((skip+next-at+trim)/blockBytes))
		command.CDW13 = uint32(trim<<16 | skip)
		if err := do(command, next == end); err != nil {
			return fmt.Errorf("%d bytes at %d: %w", next-at, at, err)
		}
		at = next
	}
	return nil
}

// checkVendor keeps npid's opcodes from a controller that does not list them.
func (d *Disk) checkVendor(ctx context.Context) error {
	var effects [1024]uint32
	if err := d.controller.Log(ctx, nvme.LogCommandEffects, &effects); err != nil {
		return fmt.Errorf("ask which commands the drive has: %w", err)
	}
	if effects[npidBlockMapEffects] != 1 {
		return errors.New("the drive does not have npid's vendor commands")
	}
	return nil
}

// Verify has the controller read whole blocks, and transfer nothing.
func (d *Disk) Verify(ctx context.Context, s Span) error {
	if d.controller.Identity().ONCS&nvme.ONCSVerify == 0 {
		return errors.New("the drive does not have the Verify command")
	}
	if _, err := d.wholeBlocks(s); err != nil {
		return err
	}
	return d.overSpan(ctx, nvme.OpVerify, s, func(command nvme.Command, _ bool) error { return d.run(ctx, command, nil) })
}

// CRC32C has the controller compute the checksum of any bytes.
func (d *Disk) CRC32C(ctx context.Context, s Span) (crc uint32, err error) {
	err = d.overSpan(ctx, nvme.OpCRC32C, s, func(command nvme.Command, _ bool) error {
		command.CDW14 = crc
		completion, err := d.Do(ctx, command, nil)
		crc = uint32(completion.Result)
		return err
	})
	return crc, err
}

// SHA256 has the controller compute the digest of any bytes, and carries the state from one command to the next.
func (d *Disk) SHA256(ctx context.Context, s Span) (digest [sha256.Size]byte, err error) {
	digest = sha256.Sum256(nil) // An empty range takes no command.
	var state []byte
	err = d.overSpan(ctx, nvme.OpSHA256, s, func(command nvme.Command, last bool) error {
		earlier, result := state, digest[:]
		if !last {
			state = make([]byte, nvme.SHA256StateBytes)
			command.CDW15, result = nvme.SHA256More, state
		}
		if earlier == nil {
			return d.run(ctx, command, result)
		}
		return d.continueSHA256(ctx, command, earlier, result)
	})
	return digest, err
}

func (d *Disk) continueSHA256(ctx context.Context, command nvme.Command, state, result []byte) error {
	for loads := 1; ; loads++ {
		loaded, err := d.Do(ctx, nvme.Command{Opcode: nvme.OpLoadSHA256, NSID: d.ID}, state)
		if err != nil {
			return err
		}
		command.CDW14 = uint32(loaded.Result)
		err = d.run(ctx, command, result)
		if failed, _ := errors.AsType[nvme.StatusError](err); failed.Status.Code() != nvme.CommandSequenceError || loads == stateLoads {
			return err
		}
	}
}

// Map calls found for each run of blocks that are not all zeroes, in order.
func (d *Disk) Map(ctx context.Context, s Span, found func(Span) error) error {
	if _, err := d.wholeBlocks(s); err != nil {
		return err
	}
	var run Span
	endRun := func() (err error) {
		if run.Length > 0 {
			err, run = found(run), Span{}
		}
		return err
	}
	err := d.overSpan(ctx, nvme.OpBlockMap, s, func(command nvme.Command, _ bool) error {
		bitmap := make([]byte, nvme.BlockMapBytes(command.Blocks()))
		err := d.run(ctx, command, bitmap)
		for i := uint32(0); err == nil && i < command.Blocks(); i++ {
			switch {
			case bitmap[i/8]>>(i%8)&1 == 0:
				err = endRun()
			case run.Length == 0:
				run = Span{int64(command.LBA()+uint64(i)) * int64(d.BlockBytes), int64(d.BlockBytes)}
			default:
				run.Length += int64(d.BlockBytes)
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	return endRun()
}

// Copy has the controller copy whole blocks of a namespace, which may be the disk's own, to offset. It returns their length.
func (d *Disk) Copy(ctx context.Context, offset int64, source *Namespace, s Span) (int64, error) {
	format, err := d.copyFormat(ctx, source)
	if err == nil {
		s, err = source.wholeBlocks(s)
	}
	if err == nil && s.Length > 0 {
		_, err = d.wholeBlocks(Span{offset, s.Length})
	}
	if err != nil {
		return 0, err
	}
	if source.ID == d.ID && s.Offset < offset+s.Length && offset < s.Offset+s.Length {
		return 0, errors.New("the source and the destination overlap")
	}
	mostBytes := min(offloadBytes, int(min(uint32(d.Identity.MSSRL), d.Identity.MCL))*d.BlockBytes)
	return s.Length, d.each("copy", offset, s.Length, mostBytes, func(p chunk) error {
		command := d.Command(nvme.OpCopy, p.lba, 1)
		command.CDW12 = format << 8
		from := nvme.CopyRange{LBA: uint64((s.Offset + p.at) / int64(d.BlockBytes)), NLB: uint16(p.blocks - 1)}
		if format == nvme.CopyBetweenNamespaces {
			from.NSID = source.ID
		}
		return d.modify(ctx, command, nvme.Marshal(&from))
	})
}

// copyFormat returns the descriptor format for a source, and enables it if that is needed.
func (d *Disk) copyFormat(ctx context.Context, source *Namespace) (uint32, error) {
	const hostBehaviorBytes, cdfeOffset = 512, 4
	id := d.controller.Identity()
	switch {
	case id.ONCS&nvme.ONCSCopy == 0 || d.Identity.MSSRL == 0 || d.Identity.MCL == 0:
		return 0, errors.New("the drive does not have the Copy command")
	case source.ID == d.ID:
		return nvme.CopyWithinNamespace, nil
	case id.OCFS&(1<<nvme.CopyBetweenNamespaces) == 0:
		return 0, errors.New("the drive cannot copy between namespaces")
	case source.BlockBytes != d.BlockBytes:
		return 0, fmt.Errorf("cannot copy blocks of %d bytes to blocks of %d", source.BlockBytes, d.BlockBytes)
	}
	behavior, command := make([]byte, hostBehaviorBytes), nvme.Command{Opcode: nvme.AdminGetFeatures, CDW10: uint32(nvme.FeatureHostBehavior)}
	_, err := d.controller.Admin(ctx, command, behavior)
	if err == nil {
		behavior[cdfeOffset] |= 1 << nvme.CopyBetweenNamespaces
		command.Opcode = nvme.AdminSetFeatures
		_, err = d.controller.Admin(ctx, command, behavior)
	}
	if err != nil {
		return 0, fmt.Errorf("enable copying between namespaces: %w", err)
	}
	return nvme.CopyBetweenNamespaces, nil
}
