package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/internal/host"
)

// attachSpan is attachDisk for a command that has the card work on a range.
func (d *device) attachSpan(cmd *cobra.Command, run func(context.Context, *host.Controller, *host.Disk, host.Span) error) *cobra.Command {
	var offset, length size
	cmd.Flags().Var(&offset, "offset", "where the range starts")
	cmd.Flags().Var(&length, "length", "how long it is (default: all the rest)")
	return d.attachDisk(cmd, func(ctx context.Context, c *host.Controller, disk *host.Disk) error {
		if length == 0 && cmd.Flags().Changed("length") { // A script that computes it must not get all the rest.
			return errors.New("--length is 0; leave it out for all the rest")
		}
		return run(ctx, c, disk, host.Span{Offset: int64(offset), Length: int64(length)})
	})
}

func (d *device) copyCommand() *cobra.Command {
	var to size
	var sourceID uint32
	cmd := &cobra.Command{
		Use:   "copy DEVICE --to OFFSET",
		Short: "Have the card copy a range, within a namespace or from another",
		Example: "  npihost copy /run/npid/pf0vf0 --length 1G --to 4G\n" +
			"  npihost copy /run/npid/pf0vf0 --from-nsid 1 --nsid 2 --to 0",
	}
	cmd.Flags().Var(&to, "to", "where the copy goes, in the namespace that --nsid names")
	cmd.Flags().Uint32Var(&sourceID, "from-nsid", 0, "the namespace that has the range (default, or 0: the same)")
	cobra.CheckErr(cmd.MarkFlagRequired("to"))
	return d.attachSpan(cmd, func(ctx context.Context, c *host.Controller, disk *host.Disk, s host.Span) error {
		source, err := c.Namespace(ctx, cmp.Or(sourceID, disk.ID))
		if err != nil {
			return err
		}
		copied, err := disk.Copy(ctx, int64(to), source, s)
		if err == nil {
			err = disk.Flush(ctx)
		}
		if err == nil {
			cmd.PrintErrf("copied %d bytes to %d\n", copied, to)
		}
		return err
	})
}

func (d *device) scrubCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "scrub DEVICE", Short: "Have the card check that a range can be read"}
	return d.attachSpan(cmd, func(ctx context.Context, _ *host.Controller, disk *host.Disk, s host.Span) error {
		return disk.Verify(ctx, s)
	})
}

func (d *device) sha256Command() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "sha256 DEVICE",
		Short:   "Have the card compute a range's SHA-256",
		Example: "  npihost sha256 /run/npid/pf0vf0 --length $(stat -c %s disk.img)",
	}
	return d.attachSpan(cmd, func(ctx context.Context, _ *host.Controller, disk *host.Disk, s host.Span) error {
		digest, err := disk.SHA256(ctx, s)
		if err == nil {
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%x\n", digest)
		}
		return err
	})
}

func (d *device) crc32cCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "crc32c DEVICE", Short: "Have the card compute a range's CRC-32C"}
	return d.attachSpan(cmd, func(ctx context.Context, _ *host.Controller, disk *host.Disk, s host.Span) error {
		crc, err := disk.CRC32C(ctx, s)
		if err == nil {
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%08x\n", crc)
		}
		return err
	})
}

func (d *device) mapCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "map DEVICE", Short: "List the offset and length of each run of blocks that are not zero"}
	return d.attachSpan(cmd, func(ctx context.Context, _ *host.Controller, disk *host.Disk, s host.Span) error {
		return disk.Map(ctx, s, func(run host.Span) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), run.Offset, run.Length)
			return err
		})
	})
}
