// Command npictl is the operator's client for npid.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/npid-project/npid/cmd/npictl/internal/npictl"
)

func main() {
	// The context ends at the first signal, and a second one kills.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	os.Exit(npictl.Run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
