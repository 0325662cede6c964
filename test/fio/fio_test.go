//go:build system

package fio

import (
	"bufio"
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/npid-project/npid/internal/host/hosttest"
)

// serveNBD runs npihost until the test ends, and returns its socket.
func serveNBD(t *testing.T, npihost string, drive *hosttest.Drive) string {
	socket := filepath.Join(drive.Dir, "nbd")
	var complaints bytes.Buffer
	server := exec.Command(npihost, "nbd", drive.Path, "--socket", socket)
	server.Stderr = &complaints
	output, err := server.StdoutPipe()
	hosttest.Must(t, err)
	hosttest.Must(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Signal(os.Interrupt)
		if err := server.Wait(); err != nil || complaints.Len() > 0 {
			t.Errorf("npihost: %v\n%s", err, &complaints)
		}
	})
	_, err = bufio.NewReader(output).ReadString('\n')
	hosttest.Must(t, err)
	return socket
}

func fio(t *testing.T, socket string, args ...string) ([]byte, error) {
	command := exec.CommandContext(t.Context(), "fio", args...)
	command.Env = append(os.Environ(), "NBD_SOCKET="+socket)
	return command.CombinedOutput()
}

func TestFio(t *testing.T) {
	npihost := filepath.Join(t.TempDir(), "npihost")
	if output, err := exec.Command("go", "build", "-o", npihost, "../../cmd/npihost").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for _, way := range []hosttest.Way{hosttest.Shadow, hosttest.Window} {
		t.Run(way.Name, func(t *testing.T) {
			drive := hosttest.Start(t, hosttest.Config{Way: way, BlockBytes: 4096, Bytes: 32 << 20})
			socket := serveNBD(t, npihost, drive)
			for _, args := range [][]string{{"verify.fio"}, {"trim.fio"}, {"--parse-only", "perf.fio"}} {
				if output, err := fio(t, socket, args...); err != nil {
					t.Fatalf("fio %v: %v\n%s", args, err, output)
				}
			}
			if drive.Gate.Flushes.Load() == 0 || drive.Gate.Deallocations.Load() == 0 {
				t.Error("no flush or no trim reached the device")
			}
			drive.Pollers[0].Call(func() { drive.Stored.Bytes()[5<<20] ^= 1 })
			if output, err := fio(t, socket, "--section=check", "trim.fio"); err == nil || !bytes.Contains(output, []byte("verify")) {
				t.Errorf("fio missed a damaged block: %v\n%s", err, output)
			}
		})
	}
}
