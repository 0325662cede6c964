package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

const supervisorPollInterval = 200 * time.Millisecond

func newInstallCommand() *cobra.Command {
	var upgrade bool
	command := &cobra.Command{
		Use:   "install FOLDER",
		Short: "Copy this program into a folder, from which a container runs it across changes of image",
		Long: "Copy this program to FOLDER/npid, unless that exists.\n\n" +
			"With --upgrade, replace a different one, have the `serve --supervise` that runs it restart the daemon,\n" +
			"and then wait for a signal, as a container's process must.",
		Args: cobra.ExactArgs(1),
		RunE: func(command *cobra.Command, arguments []string) error {
			path, err := filepath.Abs(filepath.Join(arguments[0], "npid"))
			if err != nil {
				return err
			}
			copied, err := installAt(path, upgrade)
			if err != nil {
				return err
			}
			if copied && upgrade {
				if err := reloadSupervisor(command.Context(), path); err != nil {
					return err
				}
			}
			fmt.Fprintln(command.OutOrStdout(), map[bool]string{true: "installed", false: "kept"}[copied], path)
			if upgrade {
				<-command.Context().Done()
			}
			return nil
		},
	}
	command.Flags().BoolVar(&upgrade, "upgrade", false, "replace a different program, restart its daemon, and stay")
	return command
}

// installAt renames a whole file into place, since a daemon that crashes may be started from path at any moment.
func installAt(path string, replace bool) (copied bool, err error) {
	own, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return false, err
	}
	present, err := os.ReadFile(path)
	if !errors.Is(err, fs.ErrNotExist) && (err != nil || !replace || bytes.Equal(own, present)) {
		return false, err
	}
	draft, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return false, err
	}
	_, err = draft.Write(own)
	if err = errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return false, err
	}
	return true, os.Rename(draft.Name(), path)
}

// reloadSupervisor waits for a supervisor that has started a child, and so is ready for the signal.
func reloadSupervisor(ctx context.Context, path string) error {
	for {
		stats, _ := filepath.Glob("/proc/[0-9]*/stat")
		for _, stat := range stats {
			text, _ := os.ReadFile(stat)
			fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:])) // state, parent, ...
			if len(fields) > 1 && isSupervised(filepath.Dir(stat), path) && isSupervised("/proc/"+fields[1], path) {
				parent, _ := strconv.Atoi(fields[1])
				return syscall.Kill(parent, syscall.SIGHUP)
			}
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("no `%s serve --supervise` was running", path)
		case <-time.After(supervisorPollInterval):
		}
	}
}

func isSupervised(process, path string) bool {
	line, _ := os.ReadFile(process + "/cmdline")
	arguments := strings.Split(string(line), "\x00")
	return arguments[0] == path && slices.Contains(arguments, "--supervise")
}
