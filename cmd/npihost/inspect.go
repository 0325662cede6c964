package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npihost/internal/report"
	"github.com/npid-project/npid/internal/host"
)

func (d *device) identifyCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "identify DEVICE", Short: "Describe the controller and its namespaces"}
	return d.attachReport(cmd, func(ctx context.Context, c *host.Controller) (report.Report, error) {
		identity, err := report.Identify(ctx, c, d.nsid)
		if err != nil {
			return nil, err
		}
		return identity, nil
	})
}

func (d *device) smartCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "smart DEVICE", Short: "Show the controller's health and counters"}
	return d.attachReport(cmd, func(ctx context.Context, c *host.Controller) (report.Report, error) {
		log, err := c.SMART(ctx)
		if err != nil {
			return nil, err
		}
		return report.HealthOf(&log), nil
	})
}
