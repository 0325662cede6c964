package npictl

import (
	"context"

	"github.com/spf13/cobra"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func exclusiveFlags(cmd *cobra.Command, spec *npidv1.VolumeSpec) {
	switchFlag(cmd, &spec.Exclusive, "exclusive", "have the target refuse every other host's writes")
	cmd.Flags().BoolVar(&spec.TakeOver, "take-over", false, "take an exclusive volume from the card that has it")
	cmd.Flags().BoolVar(&spec.Incoming, "incoming", false, "for a live migration: take an exclusive volume at the host's first write")
	cmd.Flags().BoolVar(&spec.Shared, "shared", false, "let several devices write it, and pass their hosts' reservations through")
}

func describeReservation(v *npidv1.Volume) string {
	return when(v.GetSpec().GetExclusive(), list("as card "+v.GetCard(), when(v.GetIncoming(), "from the host's first write on")))
}

func (a *app) releaseVolume(ctx context.Context, id string) error {
	reply, err := a.client.ReleaseVolume(ctx, &npidv1.ReleaseVolumeRequest{VolumeId: id})
	if err != nil {
		return err
	}
	return a.show(reply.GetVolume(), func() { a.printf("Released %s. `npictl volume show` says when it is online.", id) })
}
