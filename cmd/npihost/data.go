package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npihost/internal/nbd"
	"github.com/npid-project/npid/cmd/npihost/internal/report"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

func (d *device) readCommand() *cobra.Command {
	var offset, length size
	cmd := &cobra.Command{
		Use:     "read DEVICE",
		Short:   "Copy a namespace, or part of it, to standard output",
		Example: "  npihost read /run/npid/pf0vf0 --offset 1M --length 4k | xxd",
	}
	cmd.Flags().Var(&offset, "offset", "where to start")
	cmd.Flags().Var(&length, "length", "how much to read (default, or 0: all the rest)")
	return d.attachDisk(cmd, func(ctx context.Context, _ *host.Controller, disk *host.Disk) error {
		return disk.CopyTo(ctx, cmd.OutOrStdout(), int64(offset), int64(length))
	})
}

func (d *device) writeCommand() *cobra.Command {
	var offset size
	cmd := &cobra.Command{
		Use:     "write DEVICE",
		Short:   "Copy standard input to a namespace, and flush it",
		Example: "  npihost write /run/npid/pf0vf0 < disk.img",
	}
	cmd.Flags().Var(&offset, "offset", "where to start")
	return d.attachDisk(cmd, func(ctx context.Context, _ *host.Controller, disk *host.Disk) error {
		stored, err := disk.CopyFrom(ctx, cmd.InOrStdin(), int64(offset))
		if err == nil {
			cmd.PrintErrf("wrote %d bytes at %d\n", stored, offset)
		}
		return err
	})
}

func (d *device) nbdCommand() *cobra.Command {
	var socket string
	var readOnly bool
	cmd := &cobra.Command{
		Use:   "nbd DEVICE --socket PATH",
		Short: "Serve a namespace over NBD, until interrupted",
		Example: "  npihost nbd /run/npid/pf0vf0 --socket /tmp/nbd.sock &\n" +
			"  NBD_SOCKET=/tmp/nbd.sock fio test/fio/verify.fio",
	}
	cmd.Flags().StringVar(&socket, "socket", "", "Unix socket to listen on")
	cmd.Flags().BoolVar(&readOnly, "read-only", false, "refuse writes")
	cobra.CheckErr(cmd.MarkFlagRequired("socket"))
	return d.attachDisk(cmd, func(ctx context.Context, c *host.Controller, disk *host.Disk) error {
		listener, err := nbd.Listen(socket)
		if err != nil {
			return err
		}
		serving, stop := context.WithCancelCause(ctx)
		defer stop(nil)
		server := nbd.Server{
			Device: disk, Bytes: disk.Bytes(), BlockBytes: disk.BlockBytes, ReadOnly: readOnly || disk.ReadOnly,
			CanDeallocate:  c.Identity().ONCS&nvme.ONCSDatasetManagement != 0,
			CanWriteZeroes: c.Identity().ONCS&nvme.ONCSWriteZeroes != 0,
			Report: func(err error) {
				if _, isStatus := errors.AsType[nvme.StatusError](err); isStatus || errors.Is(err, nbd.ErrProtocol) {
					cmd.PrintErrln("npihost:", err)
				} else {
					stop(err) // The controller is lost.
				}
			},
		}
		fmt.Fprintf(cmd.OutOrStdout(), "serving namespace %d (%s) at nbd+unix:///?socket=%s\n", disk.ID, report.Bytes(float64(disk.Bytes())), socket)
		if err := server.Serve(serving, listener); err != nil || ctx.Err() != nil {
			return err
		}
		return context.Cause(serving)
	})
}
