package npictl

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const waitInterval = 250 * time.Millisecond

func (a *app) jobCommands(id operand) []*cobra.Command {
	return []*cobra.Command{
		a.addPassphraseCommand(id), a.removePassphraseCommand(id), a.rekeyCommand(id), a.moveCommand(id), a.resumeCommand(id),
		a.leaf(&cobra.Command{Use: "pause VOLUME", Short: "Pause a rekey or move"}, id, func(ctx context.Context, id string) error {
			reply, err := a.client.UpdateJob(ctx, &npidv1.UpdateJobRequest{VolumeId: id, Paused: new(true)})
			return a.showJob(reply.GetVolume(), err)
		}),
		a.leaf(&cobra.Command{Use: "cancel-move VOLUME", Short: "End a move, and leave the volume where it was"}, id, func(ctx context.Context, id string) error {
			reply, err := a.client.CancelMove(ctx, &npidv1.CancelMoveRequest{VolumeId: id})
			return a.showChange(reply.GetVolume(), err, "Volume %s stays on namespace %s.", id, namespaceOf(reply.GetVolume()))
		}),
	}
}

func namespaceOf(v *npidv1.Volume) string {
	return cmp.Or(v.GetSpec().GetRemoteId(), v.GetSpec().GetId())
}

// jobFlags returns the value of --wait.
func jobFlags(cmd *cobra.Command, rate **uint64, rateDefault string) *bool {
	cmd.Flags().Var(setter{kind: "size", set: func(text string) error {
		amount, err := parseAmount(text, 1024)
		*rate = &amount
		return err
	}}, "rate", "bytes a second, such as 200M, or none"+rateDefault)
	return cmd.Flags().Bool("wait", false, "show progress, and return when it has ended")
}

func (a *app) rekeyCommand(id operand) *cobra.Command {
	var files []string
	request := new(npidv1.RekeyVolumeRequest)
	cmd := &cobra.Command{Use: "rekey VOLUME --passphrase-file FILE", Short: "Encrypt a LUKS2 volume again under a new key, while it is in use"}
	cmd.Flags().StringArrayVar(&files, passphraseFlag, nil, "`file` with a passphrase to keep (repeatable); that of a key reference is always kept")
	cmd.Flags().BoolVar(&request.DropOtherPassphrases, "drop-other-passphrases", false, "go on although the passphrases that are not given will be lost")
	wait := jobFlags(cmd, &request.BytesPerSecond, " (default 32M)")
	return a.leaf(cmd, id, func(ctx context.Context, id string) error {
		for _, file := range files {
			passphrase, err := a.readPassphrase(passphraseFlag, file)
			if err != nil {
				return err
			}
			request.Passphrases = append(request.Passphrases, passphrase)
		}
		request.VolumeId = id
		reply, err := a.client.RekeyVolume(ctx, request)
		return a.followJob(ctx, reply.GetVolume(), err, *wait)
	})
}

func (a *app) moveCommand(id operand) *cobra.Command {
	cmd := &cobra.Command{
		Use: "move VOLUME --to VOLUME", Short: "Copy a volume to another while it is in use, and switch over",
		Long: `Copy a volume to another while it is in use, and switch over.

Whatever the destination holds is overwritten. The other flags describe the destination,
as in attach, so without --key-file or --luks2 the copy is not encrypted, and without
--compress it is not compressed. The host's disk keeps its id, and so does the volume
in later commands.`,
		Example: "  npictl volume move UUID --to UUID --discovery 192.0.2.20 --luks2 --format --passphrase-file disk.pass --wait",
	}
	o := new(attachFlags)
	o.addSpecFlags(cmd)
	request := &npidv1.MoveVolumeRequest{Destination: o.spec}
	cmd.Flags().StringVar(&o.spec.Id, "to", "", "the destination's `UUID`")
	cmd.Flags().BoolVar(&request.Fill, "fill", false, "write blocks of zeroes too, for a destination that dm-crypt is to read")
	wait := jobFlags(cmd, &request.BytesPerSecond, " (default 32M)")
	return a.leaf(cmd, id, func(ctx context.Context, id string) error {
		if o.spec.Id == "" {
			return usagef("give --to")
		}
		if err := cmp.Or(refuseEmpty(cmd, attachFileFlags...), o.checkSpec()); err != nil {
			return err
		}
		if err := a.readKeys(o); err != nil {
			return err
		}
		request.VolumeId = id
		reply, err := a.client.MoveVolume(ctx, request)
		if err == nil && reply.GetVolume().GetKeyBits() > 0 && o.spec.Encryption == nil {
			a.warn([]string{"the volume is encrypted, and its copy is not; `npictl volume cancel-move` stops it"})
		}
		return a.followJob(ctx, reply.GetVolume(), err, *wait)
	})
}

func (a *app) resumeCommand(id operand) *cobra.Command {
	request := &npidv1.UpdateJobRequest{Paused: new(false)}
	cmd := &cobra.Command{Use: "resume VOLUME", Short: "Resume a rekey or move, change its rate, or wait for it"}
	wait := jobFlags(cmd, &request.BytesPerSecond, "")
	return a.leaf(cmd, id, func(ctx context.Context, id string) error {
		request.VolumeId = id
		reply, err := a.client.UpdateJob(ctx, request)
		return a.followJob(ctx, reply.GetVolume(), err, *wait)
	})
}

func describeJob(j *npidv1.Job) string {
	if j == nil {
		return ""
	}
	return list(word(j.GetKind())+when(j.GetDestinationId() != "", " to "+j.GetDestinationId()), word(j.GetState()),
		fmt.Sprintf("%s of %s", byteSize(j.GetDoneBytes()), byteSize(j.GetTotalBytes())),
		when(j.GetBytesPerSecond() > 0, "at most "+byteSize(j.GetBytesPerSecond())+"/s"), j.GetLastError())
}

func jobNote(j *npidv1.Job) string {
	return when(j != nil, fmt.Sprintf("%s %d%%", word(j.GetKind()), 100*j.GetDoneBytes()/max(j.GetTotalBytes(), 1)))
}

func (a *app) showJob(v *npidv1.Volume, err error) error {
	return a.showChange(v, err, "Volume %s: %s.", v.GetSpec().GetId(), describeJob(v.GetJob()))
}

// followJob shows a job or, with wait, its progress and its end. It waits through a restart of the daemon.
func (a *app) followJob(ctx context.Context, v *npidv1.Volume, err error, wait bool) error {
	if err != nil || !wait {
		return a.showJob(v, err)
	}
	id, job, shown := v.GetSpec().GetId(), v.GetJob(), ""
	for v.GetJob() != nil {
		if note := list(jobNote(v.GetJob()), word(v.GetJob().GetState()), v.GetJob().GetLastError()); note != shown && !a.json {
			a.printf("Volume %s: %s.", id, describeJob(v.GetJob()))
			shown = note
		}
		select {
		case <-time.After(waitInterval):
		case <-ctx.Done():
			return ctx.Err()
		}
		if reply, err := a.client.GetVolume(ctx, &npidv1.GetVolumeRequest{VolumeId: id}); err == nil {
			v = reply.GetVolume()
		} else if status.Code(err) != codes.Unavailable {
			return err
		}
	}
	if to := job.GetDestinationId(); to != "" && to != namespaceOf(v) || v.GetState() == npidv1.VolumeState_VOLUME_STATE_DETACHING {
		return fmt.Errorf("the %s of volume %s was stopped before its end", word(job.GetKind()), id)
	}
	return a.showChange(v, nil, "The %s of volume %s has ended: %s.", word(job.GetKind()), id, summarizeVolume(v))
}
