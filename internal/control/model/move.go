package model

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/convert"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// move is what a move has open.
type move struct {
	// destination has the volume's id, and the record and stack that the volume will have. No caller can find it.
	destination *volume
	mirror      *convert.Mirror
}

// remoteID names a volume's namespace at its target.
func remoteID(spec *npidv1.VolumeSpec) uuid.UUID {
	id, _ := uuid.Parse(cmp.Or(spec.RemoteId, spec.Id)) // Both were checked.
	return id
}

// completeRemoteID gives a spec's remote id its one spelling, and drops one that says nothing.
func completeRemoteID(spec *npidv1.VolumeSpec) error {
	if spec.RemoteId == "" {
		return nil
	}
	id, err := ParseID("volume.remote_id", spec.RemoteId)
	if spec.RemoteId = id.String(); spec.RemoteId == spec.Id {
		spec.RemoteId = ""
	}
	return err
}

// intentsName differs between a volume and its destination, and from that of any other volume.
func (v *volume) intentsName() string {
	if namespace := remoteID(v.record.Spec); namespace != v.id {
		return v.id.String() + "_" + namespace.String()
	}
	return v.id.String()
}

// Move starts to copy a volume to another namespace. It does nothing if that move is under way.
func (m *Model) Move(ctx context.Context, id uuid.UUID, r *npidv1.MoveVolumeRequest) (*npidv1.Volume, error) {
	spec, err := m.ResolveID(ctx, r.Destination)
	if err != nil {
		return nil, err
	}
	to, err := ParseID("destination.id", spec.GetId())
	if err != nil {
		return nil, err
	}
	return m.changeAttached(ctx, id, func(v *volume) error {
		if j := v.record.Job; j != nil && j.Destination != nil && remoteID(j.Destination.Volume.Spec) == to {
			return nil
		}
		if v.record.Origin != "" { // Its next attach would be of the old namespace.
			return Errorf(FailedPrecondition, "volume %s was attached for OPI's %s, which cannot follow a move", id, v.record.Origin)
		}
		if err := cmp.Or(checkIdle(v), checkOwned(v.record), checkStays(v, v.device)); err != nil {
			return err
		}
		wanted, err := m.newDestination(v, proto.CloneOf(spec), to)
		if err == nil {
			err = cmp.Or(m.checkPlaintext(wanted), m.checkAlias(ctx, wanted))
		}
		if err != nil {
			return err
		}
		stored := newJobRecord(r.BytesPerSecond)
		stored.Fill = r.Fill
		return m.beginMove(ctx, v, wanted, stored)
	})
}

// newDestination checks a request for a destination, which gets what the host must not see change.
func (m *Model) newDestination(v *volume, spec *npidv1.VolumeSpec, to uuid.UUID) (*Attachment, error) {
	have := v.record.Spec
	if v.isFurtherReader() { // Its host knows it by the id of its namespace.
		return nil, Errorf(FailedPrecondition, "volume %s is a further attachment of %s, and cannot be moved", v.id, remoteID(have))
	}
	if to == remoteID(have) {
		return nil, Errorf(AlreadyExists, "volume %s is on namespace %s already", v.id, to)
	}
	if spec.ReadOnly || spec.Deallocate != nil || spec.RemoteId != "" || spec.Incoming || spec.Shared {
		return nil, Invalidf("destination", "cannot have read_only, deallocate, incoming, shared or remote_id")
	}
	if have.ReadOnly { // The destination is written now, but is read-only from the switch on.
		if spec.GetExclusive() {
			return nil, Invalidf("destination.exclusive", "is for the one card that writes, and volume %s is read-only", v.id)
		}
		spec.Exclusive = new(false)
	}
	spec.Id, spec.RemoteId, spec.Deallocate, spec.Exclusive = have.Id, to.String(), have.Deallocate, cmp.Or(spec.Exclusive, have.Exclusive)
	if options := spec.Encryption.GetLuks2(); options.GetFormat() {
		options.SectorBytes = cmp.Or(options.SectorBytes, uint32(v.stack.data.Info().BlockBytes))
	}
	wanted, err := m.NewAttachment(spec)
	if err != nil {
		return nil, err
	}
	if e := wanted.spec.Encryption; e != nil && e.KeyStorage != npidv1.KeyStorage_KEY_STORAGE_WRAPPED {
		return nil, Invalidf("destination.encryption", "the key of a destination must be stored, so it cannot have a key reference or the key storage none")
	}
	wanted.overwritten = true
	return wanted, wanted.RequireAddress()
}

func (m *Model) beginMove(ctx context.Context, v *volume, wanted *Attachment, stored *store.Job) error {
	var undo rollback
	defer undo.run()
	to, err := m.connect(ctx, wanted, &undo)
	if err != nil {
		return err
	}
	if err := cmp.Or(checkIdle(to), wanted.checkWritable(to.record), checkFits(v, to)); err != nil {
		return err
	}
	if err := m.takeOver(to); err != nil { // The mirror flushes its destination, so this cannot wait any longer.
		return err
	}
	// The destination's secrets go inside the volume's, so that a new master key wraps them too.
	record := v.record
	secrets, err := m.parts.Store.Unseal(record.Spec.Id, record.Sealed)
	if err != nil {
		return Errorf(Internal, "%v", err)
	}
	text, _ := json.Marshal(wanted.secrets) // Strings always marshal.
	secrets.Destination, to.record.Sealed, stored.Destination = string(text), nil, &store.Destination{}
	stored.Destination.Volume = to.record
	record.Spec, record.Job, record.Sealed = proto.CloneOf(record.Spec), stored, m.seal(record.Spec, secrets)
	record.Spec.RemoteId = remoteID(record.Spec).String() // A release that would not mirror writes refuses this field.

	mirror, err := m.newMirror(v, to, false)
	if err != nil {
		return err
	}
	undo.add(func() { m.parts.Descriptors.Remove(v.moveBlockName()) })
	if err := v.stack.disk.Swap(ctx, mirror); err != nil {
		return Errorf(KindOf(err), "move volume %s: %v", v.id, err)
	}
	undo.add(func() { m.unmirror(v) })
	if err := m.storeRecord(v, record); err != nil {
		return err
	}
	undo.keep()
	m.flushAfterSwap(v)
	m.runMove(v, v.stack.disk, &move{to, mirror})
	return nil
}

func checkFits(v, to *volume) error {
	have, room := v.stack.data.Info(), to.stack.data.Info()
	if room.BlockBytes == have.BlockBytes && room.Blocks >= have.Blocks {
		return nil
	}
	return Errorf(FailedPrecondition, "volume %s has %d blocks of %d bytes, and the destination has room for %d of %d; a LUKS2 header takes 16 MiB, "+
		"and one that was just written stays", v.id, have.Blocks, have.BlockBytes, room.Blocks, room.BlockBytes)
}

func (v *volume) moveBlockName() string { return "move." + v.id.String() }

// newMirror keeps the count of copied blocks in the descriptor store. Like the host's unfinished writes, whose
// replay keeps the count true, it outlasts a crash but not a reboot.
func (m *Model) newMirror(v, to *volume, resumed bool) (*convert.Mirror, error) {
	const magic, tag = "NPIDMOVE", "copied"
	fd, saved := -1, []handover.Section(nil)
	if inherited, ok := m.parts.Descriptors.Take(v.moveBlockName()); ok {
		defer unix.Close(inherited)
		if sections, err := handover.ReadSections(inherited, magic); err == nil && resumed { // Otherwise the copy starts again.
			fd, saved = inherited, sections
		}
	}
	block, err := handover.OpenBlock(magic, []handover.Section{{Tag: tag, Version: 1, Optional: true, RecordBytes: 8, Records: 1}}, fd, saved)
	if err == nil && block.IsNew {
		if err = m.parts.Descriptors.Put(v.moveBlockName(), block.FD); err != nil {
			block.Close()
		}
	}
	if err != nil {
		return nil, Errorf(Exhausted, "keep the progress of the move of volume %s: %v", v.id, err)
	}
	mirror := convert.NewMirror(v.stack.data, to.stack.data, &handover.Records[atomic.Uint64](block, tag)[0])
	runtime.AddCleanup(mirror, (*handover.Block).Close, block) // A scrape may still read the count after the move.
	return mirror, nil
}

// storedDestination has no stack yet.
func (m *Model) storedDestination(v *volume) *volume {
	to := m.newVolume(v.id, v.record.Job.Destination.Volume)
	// The mirror replays the host's writes here too, and the move waits out its own.
	to.intents = m.intents.Recover(to.intentsName(), to.fenceTime(), true)
	return to
}

func (m *Model) destinationSecrets(v *volume) (secrets store.Secrets, err error) {
	own, err := m.parts.Store.Unseal(v.record.Spec.Id, v.record.Sealed)
	if err != nil || json.Unmarshal([]byte(own.Destination), &secrets) != nil {
		return secrets, Errorf(FailedPrecondition, "the secrets of the destination cannot be read")
	}
	return secrets, nil
}

func (m *Model) resumeMove(v *volume, disk *bdev.Disk) error {
	secrets, err := m.destinationSecrets(v)
	if err != nil {
		return err
	}
	with, err := parseSecrets(v.record.Job.Destination.Volume.Spec, secrets)
	if err != nil {
		return err
	}
	to := m.storedDestination(v)
	if to.stack, err = m.restoreStack(to, with); err != nil {
		return err
	}
	to.rememberUnsettled()
	mirror, err := m.newMirror(v, to, true)
	if err == nil {
		err = disk.Swap(m.ctx, mirror)
	}
	if err != nil {
		return errors.Join(err, to.stack.data.Close(m.ctx))
	}
	m.runMove(v, disk, &move{to, mirror})
	return nil
}

// recordDestination is recordRemote for a move's destination. It ignores any other remote volume.
func (m *Model) recordDestination(v *volume, opened *remote.Volume) {
	if v.job == nil || v.job.move == nil || v.job.move.destination.stack.remote != opened {
		return
	}
	record, stored, to := v.record, *v.record.Job, *v.record.Job.Destination
	if to.Volume.Remote = opened.Identity(); reflect.DeepEqual(to.Volume.Remote, stored.Destination.Volume.Remote) {
		return
	}
	stored.Destination, record.Job = &to, &stored
	if err := m.storeRecord(v, record); err != nil {
		v.log.Warn("cannot store the new size or paths of a move's destination", zap.Error(err))
	}
}

// distrustCopy is for a restored volume whose unfinished writes are not replayed: they may have reached one side only.
func (m *Model) distrustCopy(v *volume) {
	var running *job
	m.read(func() { running = v.job })
	if running != nil && running.move != nil && v.intents.Remaining() > 0 {
		running.move.mirror.Rewind(0)
	}
}

func (m *Model) runMove(v *volume, disk *bdev.Disk, open *move) {
	task := convert.NewMove(disk, open.mirror, m.pollerFor(v), open.destination.settledAt(), v.record.Job.Fill)
	m.runJob(v, &job{move: open}, task, func(ctx context.Context) (bool, error) { return m.switchOver(ctx, v, open.destination, task) })
}

// checkDestinationHeader matters after a backup is restored: no passphrase would open a copy under an outdated key.
func (m *Model) checkDestinationHeader(ctx context.Context, to *volume, key []byte) error {
	return m.withHeader(ctx, to, to.stack.remote, func(ctx context.Context, header *luks.Header) error {
		if right, err := header.HasKey(ctx, key); err != nil || right && header.Layout() == *to.record.LUKS {
			return err
		}
		return Errorf(FailedPrecondition, "the LUKS2 header of the destination has changed since the move began; cancel the move")
	})
}

func (m *Model) switchOver(ctx context.Context, v, to *volume, task *convert.Move) (bool, error) {
	secrets, err := m.destinationSecrets(v)
	if err == nil && isLUKS(to.record.Spec) {
		err = m.checkDestinationHeader(ctx, to, luksKeys(secrets).Key)
	}
	if err != nil {
		return false, err
	}
	record := v.record
	record.Spec, record.Remote, record.LUKS = proto.CloneOf(to.record.Spec), to.stack.remote.Identity(), to.record.LUKS
	record.Spec.ReadOnly, record.KeyBits, record.KeyCheck = v.record.Spec.ReadOnly, to.record.KeyBits, to.record.KeyCheck
	record.Sealed, record.Job, record.Disabled, record.SecretFiles = m.seal(record.Spec, secrets), nil, nil, nil
	switched, err := task.Switch(ctx, func() error {
		err := m.commit(store.PutVolume(record))
		if err == nil {
			to.stack.remote.InheritFlushFailure(v.stack.remote)
		}
		return err
	})
	if !switched {
		return false, err
	}
	if err != nil {
		v.log.Error("the move is stored, but the host's I/O waits until npid is restarted", zap.Error(err))
	}
	source, intents := v.stack, v.intents
	m.publish(func() {
		to.stack.disk = source.disk
		v.record, v.stack, v.intents, v.job, v.content, v.keyWarning = record, to.stack, to.intents, nil, contentFinding{}, ""
	})
	m.dropKey(v)
	m.parts.Descriptors.Remove(v.moveBlockName())
	v.device.front.changed(v.nsid)
	if source.data.Close(m.ctx) == nil { // The copy has waited out its write fences.
		intents.Remove()
	}
	v.log.Info("the move has ended", zap.Stringer("namespace", remoteID(record.Spec)))
	return true, nil
}

// unmirror waits only for requests in flight, each of which has a deadline.
func (m *Model) unmirror(v *volume) {
	_ = v.stack.disk.Swap(context.WithoutCancel(m.ctx), v.stack.data) // It fails only if the disk is closed.
	v.device.front.changed(v.nsid)
	m.flushAfterSwap(v)
}

// flushAfterSwap stands in for the background flushes that the disk's closed channels still owed.
func (m *Model) flushAfterSwap(v *volume) {
	if source := m.storage(v, v.stack.remote); m.config.Volumes.FlushInterval > 0 {
		m.busy.Go(func() { _ = source.Flush(m.ctx) }) // The host's own flush reports a failure.
	}
}

// dropDestination returns once no write can land on the destination of a move that has been stopped.
func (m *Model) dropDestination(v *volume) error {
	m.parts.Descriptors.Remove(v.moveBlockName())
	if v.job != nil && v.job.move != nil {
		to := v.job.move.destination
		if to.stack.data.Close(m.ctx) != nil {
			return ErrClosing
		}
		to.intents.Remove()
		return nil
	}
	to := m.storedDestination(v)
	if !m.sleep(max(to.intents.Remaining(), time.Until(to.settledAt()))) {
		return ErrClosing
	}
	to.intents.Remove()
	return nil
}

// CancelMove leaves a volume where it is. It does nothing if no job is under way.
func (m *Model) CancelMove(ctx context.Context, id uuid.UUID, _ *npidv1.CancelMoveRequest) (*npidv1.Volume, error) {
	return m.changeAttached(ctx, id, func(v *volume) error {
		if isRekey(v.record.Job) {
			return Errorf(FailedPrecondition, "a rekey cannot be cancelled, only paused")
		} else if v.record.Job == nil {
			return nil
		}
		if running := v.job; running != nil && running.move != nil {
			running.stop()
			running.move.mirror.Rewind(0)
			m.unmirror(v)
		}
		if err := m.dropDestination(v); err != nil {
			return err
		}
		record := v.record
		if secrets, err := m.parts.Store.Unseal(record.Spec.Id, record.Sealed); err == nil {
			secrets.Destination = ""
			record.Sealed = m.seal(record.Spec, secrets)
		}
		record.Spec, record.Job = proto.CloneOf(record.Spec), nil
		err := cmp.Or(completeRemoteID(record.Spec), m.storeRecord(v, record))
		m.publish(func() {
			if v.job = nil; err != nil {
				v.job = &job{problem: err, stop: func() {}}
			}
		})
		return err
	})
}

// closeIntents is for the end of the process, when each write has ended or has a fence.
func (v *volume) closeIntents() {
	v.intents.Close()
	if v.job != nil && v.job.move != nil {
		v.job.move.destination.intents.Close()
	}
}
