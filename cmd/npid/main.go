// Command npid shows hosts PCIe NVMe drives whose blocks lie, encrypted, on remote NVMe/TCP targets.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/internal/version"
)

func main() {
	// Each command's context ends at the first signal, and a second one kills.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		// A daemon that fails must exit, and be started again, even if nobody reads this.
		time.AfterFunc(time.Second, func() { os.Exit(1) })
		fmt.Fprintln(os.Stderr, "npid:", err)
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "npid",
		Short:         "Show hosts PCIe NVMe drives backed by encrypted NVMe/TCP volumes",
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(newDemoCommand(), newServeCommand(), newCheckConfigCommand(), newTargetCommand(), newStateCommand(), newInstallCommand())
	return root
}
