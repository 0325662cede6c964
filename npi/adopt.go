package npi

import (
	"errors"
	"fmt"
	"strconv"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/nvme"
)

func (f *Function) blockName() string    { return f.config.Name + ".state" }
func (f *Function) memoryPrefix() string { return f.config.Name + ".memory." }

func (f *Function) memoryName(serial uint64) string {
	return f.memoryPrefix() + strconv.FormatUint(serial, 10)
}

// openBlock adopts a predecessor's block and mappings, or makes a new block.
func (f *Function) openBlock() error {
	store := f.config.Store
	defer func() {
		for _, unclaimed := range store.Names(f.memoryPrefix()) {
			store.Remove(unclaimed)
		}
	}()

	var damage error
	if fd, ok := store.Take(f.blockName()); ok {
		damage = f.adoptBlock(fd)
		_ = unix.Close(fd)
		if damage == nil {
			f.checkAdoptedQueues()
			return nil
		}
	}
	b, fd, err := newBlock(f.config.MaxQueues)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	f.block = b
	if damage != nil {
		f.markFailed(fmt.Errorf("cannot adopt the state block: %w", damage))
	}
	if err := store.Put(f.blockName(), fd); err != nil {
		b.release()
		return fmt.Errorf("store the state block: %w", err)
	}
	return nil
}

func (f *Function) adoptBlock(fd int) error {
	if err := checkHeader(fd); err != nil {
		return err
	}
	b, err := mapBlock(fd)
	if err != nil {
		return err
	}
	if err = b.controller.Validate(); err == nil {
		err = f.adoptMappings(b)
	}
	if err != nil {
		b.release()
		return err
	}
	f.block = b
	return nil
}

func checkHeader(fd int) error {
	var header blockHeader
	var stat unix.Stat_t
	_, err := unix.Pread(fd, unsafe.Slice((*byte)(unsafe.Pointer(&header)), unsafe.Sizeof(header)), 0)
	switch err = errors.Join(err, unix.Fstat(fd, &stat)); {
	case err != nil:
		return err
	case header.magic != blockMagic:
		return errors.New("it is no state block")
	case header.version != blockVersion:
		return fmt.Errorf("it has version %d, and this program knows %d", header.version, blockVersion)
	case stat.Size != blockBytes:
		return fmt.Errorf("it has %d bytes, not %d", stat.Size, blockBytes)
	case header.maxQueues == 0 || header.maxQueues > MaxQueues:
		return fmt.Errorf("it is for %d queue pairs", header.maxQueues)
	}
	return nil
}

func (f *Function) adoptMappings(b *block) error {
	t := &table{}
	for i := range b.mappings {
		record := &b.mappings[i]
		if record.serial == 0 {
			continue
		}
		r := &hostRange{span: record.span, serial: record.serial, record: record}
		err := t.admits(r.span)
		if err == nil && r.isShared() {
			err = f.adoptMemory(r)
		}
		if err != nil {
			f.discard(append(t.ranges, r)...)
			return fmt.Errorf("mapping at %#x: %w", r.address, err)
		}
		t.insert(r)
	}
	f.memory.table.Store(t)
	f.memory.lagging.Store(t)
	return nil
}

func (f *Function) adoptMemory(r *hostRange) error {
	fd, ok := f.config.Store.Take(f.memoryName(r.serial))
	if !ok {
		return errors.New("its descriptor is missing")
	}
	defer unix.Close(fd)
	return r.mapFile(fd)
}

// checkAdoptedQueues gives up queues that make no sense. The host keeps its link, so it can reset the controller.
func (f *Function) checkAdoptedQueues() {
	registers := &f.block.registers
	if registers.csts&nvme.CSTSFatal != 0 {
		f.failure = "it failed before the daemon restarted"
	}
	if registers.running == 0 {
		return
	}
	if err := f.block.checkQueues(); err != nil {
		f.markFailed(fmt.Errorf("cannot adopt the queues of the state block: %w", err))
		registers.running = 0
		return
	}
	f.log.Info("adopted a running controller", zap.Int("commands", f.block.unfinished()))
}

func (b *block) checkQueues() error {
	if b.sqs[0].live == 0 || b.sqs[0].cqID != 0 {
		return errors.New("there is no admin queue")
	}
	if !b.registers.shadow.isAligned() {
		return errors.New("the shadow doorbells are not aligned")
	}
	for id := range uint32(queueIDs) {
		if sq := &b.sqs[id]; sq.live != 0 {
			if !b.isSound(&sq.queueRecord, id) || sq.cqID >= queueIDs || b.cqs[sq.cqID].live == 0 || id != 0 && sq.cqID == 0 {
				return fmt.Errorf("submission queue %d is damaged", id)
			}
		}
		if cq := &b.cqs[id]; cq.live != 0 {
			if !b.isSound(&cq.queueRecord, id) || cq.vector > b.maxQueues || !cq.shadow.isAligned() || !b.hasSoundSlots(id) {
				return fmt.Errorf("completion queue %d is damaged", id)
			}
		}
	}
	return nil
}

func (s shadowPages) isAligned() bool {
	return !s.inUse() || (s.values()|s.eventIndexes)%nvme.PageBytes == 0
}

func (b *block) isSound(q *queueRecord, id uint32) bool {
	limit := uint32(MaxQueueEntries)
	if id == 0 {
		limit = maxAdminEntries
	}
	return id <= b.maxQueues && q.size >= 2 && q.size <= limit && q.address%nvme.PageBytes == 0
}

func (b *block) hasSoundSlots(id uint32) bool {
	cq := &b.cqs[id]
	if cq.slotsUsed > min(maxInFlight, cq.size-1) {
		return false
	}
	posting, managing := 0, 0
	for i := range cq.slotsUsed {
		s := &b.slots[id][i]
		if s.state == slotFree {
			continue
		}
		if s.state > slotPosting || s.sqID >= queueIDs || b.sqs[s.sqID].live == 0 || b.sqs[s.sqID].cqID != id {
			return false
		}
		if s.state == slotPosting {
			posting++
		}
		if id == 0 && s.state == slotFetched && managerOf(s.command.Opcode) != nil {
			managing++
		}
	}
	return posting <= 1 && managing <= 1
}
