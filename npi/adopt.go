package npi

import (
	"errors"
	"fmt"
	"strconv"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

func (f *Function) blockName() string    { return f.config.Name + ".state" }
func (f *Function) memoryPrefix() string { return f.config.Name + ".memory." }

func (f *Function) memoryName(serial uint64) string {
	return f.memoryPrefix() + strconv.FormatUint(serial, 10)
}

// openState adopts a predecessor's block and mappings, or makes a new block.
func (f *Function) openState() (err error) {
	store := f.config.Store
	var damage error
	if fd, ok := store.Take(f.blockName()); ok {
		defer unix.Close(fd)
		var original string
		if isFormat1(fd) {
			f.block, original, damage = f.openFormat1(fd)
			defer store.Remove(original)
		} else {
			f.block, damage = openFormat2(fd)
		}
		if damage == nil {
			var unused []uint64
			unused, damage = f.adoptBlock()
			defer func() {
				for _, serial := range unused {
					store.Remove(f.memoryName(serial))
				}
			}()
		}
		if damage == nil && original == "" && !f.block.file.IsNew {
			return nil
		}
	}
	if f.block == nil {
		if f.block, err = openBlock(-1, nil); err != nil {
			return err
		}
		f.block.device.maxQueues = uint32(f.config.MaxQueues)
		f.ranges = rangeRecords{records: f.block.mappings}
	}
	if damage != nil {
		f.markFailed(fmt.Errorf("cannot adopt the state block: %w", damage))
	}
	crash.Point()
	if err = store.Put(f.blockName(), f.block.file.FD); err != nil {
		store.Remove(f.blockName()) // A full store has no room for both. Risk a crash here rather than give up the host.
		err = store.Put(f.blockName(), f.block.file.FD)
	}
	crash.Point()
	if err != nil {
		f.release()
		return fmt.Errorf("store the state block: %w", err)
	}
	return nil
}

// removeUnclaimed drops what a predecessor stored and the block does not refer to.
func (f *Function) removeUnclaimed() {
	store := f.config.Store
	for _, name := range append(store.Names(f.memoryPrefix()), store.Names(f.originalPrefix())...) {
		store.Remove(name)
	}
}

func openFormat2(fd int) (*block, error) {
	saved, err := handover.ReadSections(fd, blockMagic)
	if err != nil {
		return nil, err
	}
	return openBlock(fd, saved)
}

// adoptBlock checks the block and maps the host's memory. If it fails, the function has neither.
func (f *Function) adoptBlock() (unusedFiles []uint64, err error) {
	b := f.block
	if err = b.controller.Validate(); b.device.maxQueues == 0 || b.device.maxQueues > MaxQueues {
		err = fmt.Errorf("it is for %d queue pairs", b.device.maxQueues)
	}
	if err == nil {
		unusedFiles, err = f.adoptMappings()
	}
	if err != nil {
		b.file.Close()
		f.block = nil
	}
	return unusedFiles, err
}

// checkAdoptedQueues fails the controller if its queues are damaged. The host stays connected, so it can reset it.
func (f *Function) checkAdoptedQueues() {
	registers := f.block.registers
	if registers.csts&nvme.CSTSFatal != 0 && f.failure == "" {
		f.failure = "it failed before the daemon restarted"
	}
	if registers.running == 0 {
		return
	}
	if err := f.block.checkQueues(); err != nil {
		f.markFailed(fmt.Errorf("cannot adopt the queues of the state block: %w", err))
		commit.Store32(&registers.running, 0)
		return
	}
	f.log.Info("adopted a running controller", zap.Int("commands", f.block.unfinished()))
}

func (b *block) checkQueues() error {
	if b.sqs[0].live == 0 || b.sqs[0].cqID != 0 {
		return errors.New("there is no admin queue")
	}
	if !b.registers.shadow.isAligned() || !b.registers.formerShadow.isAligned() {
		return errors.New("the shadow doorbells are not aligned")
	}
	for id := range uint32(queueIDs) {
		if sq := &b.sqs[id]; sq.live != 0 {
			if !b.isValidQueue(&sq.queueRecord, id) || sq.cqID >= queueIDs || b.cqs[sq.cqID].live == 0 || id != 0 && sq.cqID == 0 {
				return fmt.Errorf("submission queue %d is damaged", id)
			}
		}
		if cq := &b.cqs[id]; cq.live != 0 {
			if !b.isValidQueue(&cq.queueRecord, id) || cq.vector > b.device.maxQueues || !cq.shadow.isAligned() || !b.hasValidSlots(id) {
				return fmt.Errorf("completion queue %d is damaged", id)
			}
		}
	}
	return nil
}

func (s shadowPages) isAligned() bool {
	return !s.inUse() || (s.values()|s.eventIndexes)%nvme.PageBytes == 0
}

func (b *block) isValidQueue(q *queueRecord, id uint32) bool {
	limit := uint32(MaxQueueEntries)
	if id == 0 {
		limit = maxAdminEntries
	}
	return id <= b.device.maxQueues && q.size >= 2 && q.size <= limit && q.address%nvme.PageBytes == 0
}

func (b *block) hasValidSlots(id uint32) bool {
	cq := &b.cqs[id]
	if cq.slotsUsed > min(uint32(len(b.slots[id])), cq.size-1) {
		return false
	}
	posting, exclusive := 0, 0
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
		if id == 0 && s.state == slotFetched && transportCommandOf(s.command.Opcode) != nil {
			exclusive++
		}
	}
	return posting <= 1 && exclusive <= 1
}
