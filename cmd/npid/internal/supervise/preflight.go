package supervise

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

const preflightTimeout = 30 * time.Second

// startPreflight asks the program, which may have been replaced, whether it could take over.
// It runs beside the parent's loop, which must go on serving the child.
func (s *supervisor) startPreflight() {
	verdict := make(chan error, 1)
	s.verdict = verdict // An earlier one may have seen an earlier configuration.
	go func() {
		verdict <- s.preflight()
		_ = unix.Kill(os.Getpid(), unix.SIGCHLD) // to end the loop's wait
	}()
}

func (s *supervisor) preflight() error {
	ctx, cancel := context.WithTimeout(context.Background(), preflightTimeout)
	defer cancel()
	output, err := exec.CommandContext(ctx, s.path, slices.Concat(os.Args[1:], []string{s.options.PreflightFlag})...).CombinedOutput()
	said := strings.TrimSpace(string(output))
	if err == nil || strings.Contains(said, "unknown flag: "+s.options.PreflightFlag) { // The first release has no preflight.
		return nil
	}
	return fmt.Errorf("%s (%w)", said, err)
}

// preflightPassed is true once for each preflight that does.
func (s *supervisor) preflightPassed() bool {
	select {
	case err := <-s.verdict:
		if err != nil {
			s.log.Error("not restarting, because the next daemon could not start; the present one carries on", zap.Error(err))
		}
		return err == nil
	default:
		return false
	}
}
