// Package npictl is the operator's command-line client of the npid.v1 service.
//
// It keeps no state and leaves the checking of values to the daemon. Keys come
// from files or standard input, and appear in no output.
package npictl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/internal/version"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Exit statuses.
const (
	exitFailed   = 1
	exitUsage    = 2
	exitProblems = 3
)

// errProblems ends a status that has already listed what is wrong.
var errProblems = errors.New("there are problems")

// usageError is a mistake that shows without asking the daemon.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// app is one run of the program.
type app struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	json           bool
	connection     connection
	client         npidv1.ControlServiceClient

	started    bool // cobra accepted the command line
	stdinTaken bool
}

// Run runs one command line and returns the exit status.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{stdin: stdin, stdout: stdout, stderr: stderr}
	defer a.connection.close()
	root := a.rootCommand()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errProblems):
		return exitProblems
	}
	fmt.Fprintln(stderr, "npictl:", hideKeys(err.Error()))
	if !a.started || errors.As(err, new(usageError)) {
		fmt.Fprintf(stderr, "See `%s --help`.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitFailed
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "npictl",
		Short: "Manage the drives and volumes of npid",
		Example: `  npictl device create pf0vf0
  npictl volume new-key disk.key
  npictl volume attach UUID --device pf0vf0 --discovery 192.0.2.10 --key-file disk.key
  npictl status`,
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	f := root.PersistentFlags()
	f.StringVarP(&a.connection.address, "address", "a", os.Getenv("NPID_ADDRESS"), "the daemon, as unix:PATH or host:port, if not at its usual socket ($NPID_ADDRESS)")
	f.StringVar(&a.connection.certFile, "cert", os.Getenv("NPID_CERT"), "PEM `file` with the client certificate for mutual TLS ($NPID_CERT)")
	f.StringVar(&a.connection.keyFile, "cert-key", os.Getenv("NPID_CERT_KEY"), "PEM `file` with its private key ($NPID_CERT_KEY)")
	f.StringVar(&a.connection.caFile, "ca", os.Getenv("NPID_CA"), "PEM `file` with the CA of the daemon's certificate ($NPID_CA)")
	f.StringVar(&a.connection.serverName, "server-name", "", "the `name` in the daemon's certificate, if not the address's host")
	f.BoolVar(&a.connection.plaintext, "insecure-plaintext", false, "send requests, and any keys in them, unencrypted beyond loopback")
	f.DurationVar(&a.connection.timeout, "timeout", time.Minute, "how long to wait for each reply")
	f.BoolVar(&a.json, "json", false, "print JSON")
	root.AddCommand(a.statusCommand(), a.deviceCommand(), a.volumeCommand(), a.qosCommand(),
		a.accelCommand(), a.topCommand(), a.statsCommand(), a.watchCommand(), a.labelCommand(), a.discoverCommand(), a.exportCommand(), a.applyCommand(), a.importCommand(),
		a.bundleCommand())
	return root
}

// group is a command that only holds others. Unlike cobra's own, it fails on a wrong name.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: name, Short: short, SuggestionsMinimumDistance: 2,
		FParseErrWhitelist: cobra.FParseErrWhitelist{UnknownFlags: true},
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return cmd.Help()
			}
			if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
				return usagef("unknown command %q; did you mean `%s %s`?", args[0], cmd.CommandPath(), near[0])
			}
			return usagef("unknown command %q", args[0])
		},
	}
	cmd.AddCommand(commands...)
	return cmd
}

// operand describes the one argument that a command may take.
type operand struct {
	what     string // "" if there is none
	optional bool
	shortID  bool // the start of an attached volume's id will do
	complete cobra.CompletionFunc
}

// leaf finishes a command that talks to the daemon.
func (a *app) leaf(cmd *cobra.Command, arg operand, run func(ctx context.Context, arg string) error) *cobra.Command {
	cmd.Args = arg.check
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
		if arg.complete == nil || len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return arg.complete(cmd, args, prefix)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		a.started = true
		if a.client, err = a.connection.open(); err != nil {
			return err
		}
		name := cmp.Or(args...)
		if arg.shortID {
			if name, err = a.expandID(cmd.Context(), name); err != nil {
				return err
			}
		}
		return run(cmd.Context(), name)
	}
	return cmd
}

func (o operand) check(_ *cobra.Command, args []string) error {
	switch {
	case o.what == "" && len(args) > 0:
		return usagef("unexpected argument %q", args[0])
	case len(args) > 1:
		return usagef("unexpected argument %q", args[1])
	case o.what != "" && !o.optional && cmp.Or(args...) == "":
		return usagef("give %s", o.what)
	}
	return nil
}
