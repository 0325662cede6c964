package main

import (
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npid/internal/demo"
)

func newDemoCommand() *cobra.Command {
	var options demo.Options
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Run a target, the daemon and a host in one process, and show the result",
		Long: `Start a target and the daemon, attach an encrypted volume, and drive it as a host would.

It needs no root and no network, and removes all that it makes.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			signal.Ignore(syscall.SIGPIPE) // clean up even if the output's reader has gone
			return demo.Run(cmd.Context(), cmd.OutOrStdout(), options)
		},
	}
	cmd.Flags().BoolVar(&options.Keep, "keep", false, "keep running until interrupted, and print what to try next")
	return cmd
}
