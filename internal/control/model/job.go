package model

import (
	"cmp"
	"context"
	"math"
	"strings"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/metrics"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/convert"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const defaultJobRate = 32 << 20

// job is the running part of a volume's rekey or move. Its record's Job is the stored part.
type job struct {
	*convert.Job       // nil if it could not start
	problem      error // why not
	stop         func()
	move         *move // nil in a rekey
}

func isRekey(j *store.Job) bool { return j != nil && j.Destination == nil }

func newJobRecord(rate *uint64) *store.Job {
	return &store.Job{BytesPerSecond: *cmp.Or(rate, new(uint64(defaultJobRate)))}
}

func jobSettings(j *store.Job) convert.Settings {
	return convert.Settings{BytesPerSecond: j.BytesPerSecond, Paused: j.Paused}
}

// changeAttached runs change under the lock of an attached volume, and describes the outcome.
func (m *Model) changeAttached(ctx context.Context, id uuid.UUID, change func(*volume) error) (*npidv1.Volume, error) {
	v, unlock, err := m.lockAttached(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := change(v); err != nil {
		return nil, err
	}
	return m.describeVolume(v), nil
}

func (m *Model) storeRecord(v *volume, record store.Volume) error {
	err := m.commit(store.PutVolume(record))
	if err == nil {
		m.publish(func() { v.record = record })
	}
	return err
}

func checkIdle(v *volume) error {
	switch {
	case v.stack == nil:
		return Errorf(FailedPrecondition, "volume %s is locked", v.id)
	case v.record.Job != nil:
		return Errorf(FailedPrecondition, "volume %s has a rekey or move under way", v.id)
	case v.stack.awaitsHeader():
		return Errorf(FailedPrecondition, "the stored key of volume %s has not been found in its LUKS2 header; see `npictl status`", v.id)
	}
	return nil
}

func checkWritable(record store.Volume) error {
	if record.Spec.ReadOnly || record.Remote.ReadOnly {
		return Errorf(FailedPrecondition, "volume %s is read-only", remoteID(record.Spec))
	}
	return checkOwned(record)
}

// checkOwned matters because a job's first flush would take the volume from the card that still serves it.
func checkOwned(record store.Volume) error {
	if record.Remote.Claim.Incoming {
		return Errorf(FailedPrecondition, "volume %s is still with another card", remoteID(record.Spec))
	}
	return nil
}

// checkStays refuses a job on a device that can migrate. The destination's daemon would use the old key or the old
// namespace, or run the same rekey, and neither daemon can tell that the other has the volume.
func checkStays(v *volume, d *device) error {
	if d.kind.isItsVolume {
		return Errorf(FailedPrecondition, "a rekey or move of volume %s cannot run on a virtio-blk device, whose VM may migrate; "+
			"run it with the volume on an NVMe device", v.id)
	}
	return checkUnshared(v, "a rekey or move")
}

// rememberUnsettled has the next process keep off a volume for as long as this one's job does, even after a clean stop.
func (v *volume) rememberUnsettled() {
	if left := time.Until(v.settledAt()); left > 0 {
		v.intents.Settle(v.intents.Raise(0, math.MaxUint64), left)
	}
}

// resumeJob carries on with the job in a volume's record, on a disk that no host has yet.
func (m *Model) resumeJob(v *volume, disk *bdev.Disk) {
	switch {
	case isRekey(v.record.Job):
		v.rememberUnsettled()
		if err := m.runRekey(v, disk, v.stack.rekeying, true); err != nil {
			panic(err) // The keys have been parsed, and the disk is new.
		}
	case v.record.Job != nil:
		if err := m.resumeMove(v, disk); err != nil {
			m.parts.Descriptors.Remove(v.moveBlockName())
			v.log.Error("the move cannot go on", zap.Error(err))
			m.publish(func() {
				v.job = &job{problem: Errorf(KindOf(err), "%v; cancel the move, and start it again", err), stop: func() {}}
			})
		}
	}
}

// runJob runs a task until finish, which is called under the volume's lock, ends the job.
func (m *Model) runJob(v *volume, j *job, task convert.Task, finish func(context.Context) (ended bool, err error)) {
	ctx, cancel := context.WithCancel(m.ctx)
	stopped := make(chan struct{})
	j.Job, j.stop = convert.NewJob(task, jobSettings(v.record.Job)), func() { cancel(); <-stopped }
	m.publish(func() { v.job = j })
	verified := v.stack.verified
	m.busy.Go(func() {
		defer close(stopped)
		defer cancel()
		// A device that is being restored has yet to replay its writes, or to say that it does not.
		if unlock, err := m.lock(ctx, v.device.name); err == nil {
			unlock()
		}
		if verified != nil { // A move must not copy what a stale key makes of the data.
			_ = m.await(ctx, verified)
		}
		j.Run(ctx, func(ctx context.Context) (bool, error) {
			unlock, err := m.lock(ctx, v.id)
			if err != nil {
				return false, err
			}
			defer unlock()
			if v.record.Detaching {
				return true, nil
			}
			return finish(ctx)
		}, func(err error) { v.log.Warn("a step of the rekey or move failed, and is tried again", zap.Error(err)) })
	})
}

// dropJob ends the job of a volume that its host has lost. It returns false if the model closes first.
func (m *Model) dropJob(v *volume) bool {
	if v.job != nil {
		v.job.stop()
	}
	if isRekey(v.record.Job) { // No write fence covers an earlier process's part of it.
		return m.sleep(time.Until(v.settledAt()))
	}
	return v.record.Job == nil || m.dropDestination(v) == nil
}

// UpdateJob pauses or resumes a rekey or move, or changes its rate.
func (m *Model) UpdateJob(ctx context.Context, id uuid.UUID, r *npidv1.UpdateJobRequest) (*npidv1.Volume, error) {
	return m.changeAttached(ctx, id, func(v *volume) error {
		record := v.record
		if record.Job == nil {
			return Errorf(FailedPrecondition, "volume %s has no rekey or move under way", id)
		}
		next := *record.Job
		next.Paused, next.BytesPerSecond = *cmp.Or(r.Paused, &next.Paused), *cmp.Or(r.BytesPerSecond, &next.BytesPerSecond)
		record.Job = &next
		err := m.storeRecord(v, record)
		if err == nil && v.job != nil && v.job.Job != nil {
			v.job.Set(jobSettings(&next))
		}
		return err
	})
}

// describeConversion adds a volume's job to its description, and takes a header off its size.
func describeConversion(now *volume, message *npidv1.Volume) {
	if layout := now.record.LUKS; layout != nil {
		size := message.Blocks * uint64(message.BlockBytes)
		message.BlockBytes = max(message.BlockBytes, uint32(layout.SectorBytes))
		message.Blocks = (size - min(layout.DataOffset, size)) / uint64(message.BlockBytes)
	}
	stored := now.record.Job
	if stored == nil || now.record.Detaching {
		return
	}
	j := &npidv1.Job{
		Kind: npidv1.JobKind_JOB_KIND_REKEY, State: npidv1.JobState_JOB_STATE_RUNNING,
		BytesPerSecond: stored.BytesPerSecond, TotalBytes: message.Blocks * uint64(message.BlockBytes),
	}
	if stored.Destination != nil {
		j.Kind, j.DestinationId = npidv1.JobKind_JOB_KIND_MOVE, remoteID(stored.Destination.Volume.Spec).String()
	}
	switch running := now.job; {
	case running == nil:
		j.LastError = textOf(now.problem)
	case running.Job == nil:
		j.LastError = textOf(running.problem)
	default:
		j.DoneBytes, j.TotalBytes = running.Progress()
		j.LastError = textOf(running.Err())
	}
	if stored.Paused {
		j.State = npidv1.JobState_JOB_STATE_PAUSED
	} else if j.LastError != "" {
		j.State = npidv1.JobState_JOB_STATE_RETRYING
	}
	message.Job = j
}

func jobKindName(j *npidv1.Job) string {
	return strings.ToLower(strings.TrimPrefix(j.Kind.String(), "JOB_KIND_"))
}

func measureJob(j *npidv1.Job) *metrics.Job {
	if j == nil {
		return nil
	}
	return &metrics.Job{Kind: jobKindName(j), State: stateName(j.State), DoneBytes: j.DoneBytes, TotalBytes: j.TotalBytes}
}
