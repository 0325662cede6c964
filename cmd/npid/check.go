package main

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon"
)

func newCheckConfigCommand() *cobra.Command {
	var (
		userName string
		offline  bool
	)
	command := &cobra.Command{
		Use:   "check-config [FILE]",
		Short: "Check that the daemon could start on a configuration file",
		Long: "Check that the daemon could start on a configuration file: the keys and certificates that it names,\n" +
			"the stored state, the CPUs, the listeners and the folders. A running daemon is not disturbed.",
		Args: cobra.MaximumNArgs(1),
		RunE: func(command *cobra.Command, arguments []string) error {
			file := append(arguments, config.DefaultFile)[0]
			c, err := config.Load(file)
			switch {
			case err != nil:
			case offline:
				err = c.Check()
			default:
				err = preflightAs(command, userName, file, c)
			}
			if err == nil {
				fmt.Fprintln(command.OutOrStdout(), file, "is valid")
			}
			return err
		},
	}
	command.Flags().StringVar(&userName, "user", "", "check as `USER` (default for root: the owner of the state folder, or of the run folder)")
	command.Flags().BoolVar(&offline, "offline", false, "check only the file and the files that it names, as for another machine")
	return command
}

func preflight(command *cobra.Command, c *config.Config) error {
	warning, err := daemon.Preflight(c)
	if warning != nil {
		command.PrintErrln("npid: warning:", warning)
	}
	return err
}

// preflightAs becomes the daemon's user for good, since root can read what that user cannot.
func preflightAs(command *cobra.Command, userName, file string, c *config.Config) error {
	account, err := daemonUser(userName, c)
	if err != nil {
		return err
	}
	if account != nil && account.Uid != strconv.Itoa(os.Geteuid()) {
		if err := become(account); err != nil {
			return fmt.Errorf("become user %s: %w", account.Username, err)
		}
		if _, err := config.Load(file); err != nil {
			return fmt.Errorf("as user %s: %w", account.Username, err)
		}
	}
	return preflight(command, c)
}

// daemonUser returns nil if nothing says that the daemon's user is another.
func daemonUser(name string, c *config.Config) (*user.User, error) {
	if name != "" {
		return user.Lookup(name)
	}
	for _, dir := range []string{c.StateDir, c.RunDir} {
		var info syscall.Stat_t
		if os.Geteuid() != 0 || syscall.Stat(dir, &info) != nil || info.Uid == 0 {
			continue
		}
		id := fmt.Sprint(info.Uid)
		if account, err := user.LookupId(id); err == nil {
			return account, nil
		}
		return &user.User{Username: id, Uid: id, Gid: fmt.Sprint(info.Gid)}, nil // as in a container
	}
	return nil, nil
}

func become(account *user.User) error {
	names, _ := account.GroupIds() // An account may have none.
	var groups []int
	for _, name := range names {
		if id, err := strconv.Atoi(name); err == nil {
			groups = append(groups, id)
		}
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return err
	}
	return errors.Join(syscall.Setgroups(groups), syscall.Setgid(gid), syscall.Setuid(uid))
}
