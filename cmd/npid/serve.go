package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npid/internal/supervise"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon"
)

func newServeCommand() *cobra.Command {
	var (
		file                  string
		supervised, checkOnly bool
		given                 = config.Default()
	)
	load := func(command *cobra.Command) (*config.Config, error) {
		c, err := loadConfig(file)
		if err != nil {
			return nil, err
		}
		override(command, "state-dir", c, "state_dir", &c.StateDir, given.StateDir)
		override(command, "run-dir", c, "run_dir", &c.RunDir, given.RunDir)
		override(command, "grpc", c, "grpc.listen", &c.GRPC.Listen, given.GRPC.Listen)
		override(command, "insecure-plaintext", c, "grpc.insecure_plaintext", &c.GRPC.Insecure, given.GRPC.Insecure)
		override(command, "metrics", c, "metrics.listen", &c.Metrics.Listen, given.Metrics.Listen)
		override(command, "pprof", c, "metrics.pprof", &c.Metrics.Pprof, given.Metrics.Pprof)
		override(command, "pollers", c, "pollers.count", &c.Pollers.Count, given.Pollers.Count)
		override(command, "accel", c, "accel.driver", &c.Accel.Driver, given.Accel.Driver)
		override(command, "hold-volumes", c, "volumes.hold", &c.Volumes.Hold, given.Volumes.Hold)
		override(command, "log-level", c, "log.level", &c.Log.Level, given.Log.Level)
		return c, nil
	}
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run the daemon",
		Long:  "Run the daemon. It needs no configuration file, and a flag wins over one.",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			isParent := supervised && !supervise.IsChild()
			if !checkOnly && !isParent {
				logs := daemon.OpenLogs()
				defer logs.Flush()
				return daemon.Run(command.Context(), func() (*config.Config, error) { return load(command) }, logs)
			}
			c, err := load(command)
			if err != nil {
				return err
			}
			if checkOnly {
				return preflight(command, c)
			}
			return runSupervisor(c)
		},
	}
	flags := command.Flags()
	flags.StringVar(&file, "config", "", "read settings from `FILE`")
	flags.StringVar(&given.StateDir, "state-dir", given.StateDir, "keep devices and volumes in `DIR`")
	flags.StringVar(&given.RunDir, "run-dir", given.RunDir, "make sockets in `DIR`")
	flags.StringArrayVar(&given.GRPC.Listen, "grpc", nil, "serve gRPC at `ADDR`, host:port or unix:PATH; may be repeated (default unix:<run-dir>/npid.sock)")
	flags.BoolVar(&given.GRPC.Insecure, "insecure-plaintext", false, "allow gRPC beyond loopback without TLS: anyone who can reach it controls the daemon")
	flags.StringVar(&given.Metrics.Listen, "metrics", given.Metrics.Listen, "serve /metrics, /healthz and /readyz at `ADDR`, or off")
	flags.BoolVar(&given.Metrics.Pprof, "pprof", false, "serve /debug/pprof there too")
	flags.IntVar(&given.Pollers.Count, "pollers", 1, "run the data path on `N` threads")
	flags.StringVar(&given.Accel.Driver, "accel", given.Accel.Driver, "run ciphers and digests with `DRIVER`: inline or lookaside")
	flags.TextVar(&given.Log.Level, "log-level", given.Log.Level, "log from `LEVEL` up: debug, info, warn or error")
	flags.BoolVar(&given.Volumes.Hold, "hold-volumes", false, "connect no stored volume until it is released, as after restoring a backup")
	flags.BoolVar(&supervised, "supervise", false, "run under a parent that keeps hosts attached through crashes, and restarts on SIGHUP")
	flags.BoolVar(&checkOnly, "preflight", false, "only check that the daemon could start like this, as check-config does")
	return command
}

func runSupervisor(c *config.Config) error {
	if err := c.Check(); err != nil {
		return err
	}
	if err := os.MkdirAll(c.RunDir, c.RunMode()); err != nil {
		return fmt.Errorf("run folder: %w", err)
	}
	logs := daemon.OpenLogs()
	defer logs.Flush()
	return supervise.Run(logs.Logger(c.Log), supervise.Options{Folder: c.RunDir, PreflightFlag: "--preflight"})
}

// override replaces a setting if its flag was given.
func override[T any](command *cobra.Command, flag string, c *config.Config, key string, setting *T, value T) {
	if command.Flags().Changed(flag) {
		*setting = value
		c.SetBy(key, "--"+flag)
	}
}

func loadConfig(file string) (*config.Config, error) {
	if file == "" {
		return config.Default(), nil
	}
	return config.Load(file)
}
