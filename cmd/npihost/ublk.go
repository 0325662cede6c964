package main

import (
	"errors"
	"fmt"
	"sync"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/google/uuid"
	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npihost/internal/ublk"
)

func (d *device) ublkCommand() *cobra.Command {
	var links string
	cmd := &cobra.Command{
		Use:   "ublk DEVICE",
		Short: "Give this machine a /dev/ublkbN for each volume",
		Long: "Give this machine a /dev/ublkbN for each volume, also for those that are attached later.\n\n" +
			"SIGINT and SIGTERM remove the disks. After any other end they stay, and their I/O waits\n" +
			"until the same command runs again.",
		Example: "  npihost ublk /run/npid/pf0vf0 &\n  mount /run/npihost/pf0vf0/VOLUME /mnt",
	}
	cmd.Flags().StringVar(&links, "links", "", "folder for a link to each disk, named by its volume (default: /run/npihost/ and the device's name)")
	cmd.Args = d.checkArguments
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if cmd.Flags().Changed("nsid") {
			return errors.New("ublk serves every volume of the device, and takes no --nsid")
		}
		d.options.MemoryBytes = ublk.MemoryBytes
		if cmd.Flags().Changed("memory") {
			d.options.MemoryBytes = int(d.memory)
		}
		var printing sync.Mutex
		return ublk.Serve(cmd.Context(), ublk.Config{
			Device: args[0], Options: d.options, Links: links,
			Changed: func(volume uuid.UUID, path string, served bool) {
				printing.Lock()
				defer printing.Unlock()
				if served {
					fmt.Fprintln(cmd.OutOrStdout(), path, volume)
				} else {
					cmd.PrintErrf("npihost: removed %s, the disk of volume %s\n", path, volume)
				}
			},
			Ready: func() { _, _ = daemon.SdNotify(false, daemon.SdNotifyReady) },
			Warn: func(err error) {
				printing.Lock()
				defer printing.Unlock()
				cmd.PrintErrln("npihost:", err)
			},
		})
	}
	return cmd
}
