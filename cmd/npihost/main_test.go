package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/npid-project/npid/cmd/npihost/internal/report"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
)

// npihost runs a command line, with DEVICE last.
func npihost(ctx context.Context, drive *hosttest.Drive, input, line string) (string, error) {
	var output bytes.Buffer
	root := newRootCommand()
	root.SetArgs(append(strings.Fields(line), drive.Dir))
	root.SetIn(strings.NewReader(input))
	root.SetOut(&output)
	root.SetErr(io.Discard)
	err := root.ExecuteContext(ctx)
	return output.String(), err
}

func TestCommands(t *testing.T) {
	for _, way := range []hosttest.Way{hosttest.Shadow, hosttest.Window} {
		t.Run(way.Name, func(t *testing.T) {
			drive := hosttest.Start(t, hosttest.Config{Way: way, BlockBytes: 4096})
			run := func(input, line string, into any) string {
				t.Helper()
				drive.AwaitVacancy()
				output, err := npihost(t.Context(), drive, input, line)
				hosttest.Must(t, err)
				if into != nil {
					hosttest.Must(t, json.Unmarshal([]byte(output), into))
				}
				return output
			}
			var identity report.Identity
			if run("", "identify --json", &identity); len(identity.Namespaces) != 1 || identity.Namespaces[0].UUID != drive.UUID {
				t.Errorf("identify: %+v", identity)
			}
			if text := run("", "identify", nil); !strings.Contains(text, "16 MiB (4096 blocks of 4096 bytes)") {
				t.Errorf("identify:\n%s", text)
			}
			var verified report.Verify
			if run("", "verify --commands 50 --seed 9 --json", &verified); !verified.Passed || verified.Seed != 9 || verified.Commands() < 50 {
				t.Errorf("verify: %+v", verified)
			}
			var perf report.Perf
			for perf.Writes == 0 { // An overloaded machine may get nothing done in the time.
				run("", "perf -w randwrite -s 8k -t 20ms --json", &perf)
			}
			if perf.Reads != 0 || perf.IOBytes != 8192 || perf.Latency.P99 == 0 {
				t.Errorf("perf: %+v", perf)
			}
			var health report.Health
			if run("", "smart --json", &health); health.HostWrites != verified.Writes+perf.Writes || health.UnsafeShutdowns != 0 {
				t.Errorf("smart: %+v", health)
			}
			run("hello, drive", "write --offset 4090", nil)
			if got := run("", "read --offset 4097 --length 5", nil); got != "drive" {
				t.Errorf("read %q", got)
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	drive := hosttest.Start(t, hosttest.Config{Way: hosttest.Window})
	_, err := npihost(t.Context(), drive, "precious", "write")
	hosttest.Must(t, err)
	for line, want := range map[string]string{
		"verify":                      "--force",
		"perf -w randrw":              "--force",
		"perf -w sideways":            "--pattern",
		"perf -s 1000":                "multiple of 512",
		"perf -s 4x":                  "such as",
		"perf -s 99999999999t":        "such as",
		"perf -q 5000":                "depth",
		"perf --queues 65":            "only 64",
		"read --offset 17M":           "within the namespace",
		"write --offset 16777215":     "ends after 1 bytes",
		"identify -n 2":               "not active",
		"identify --doorbells silent": "auto, trapped or mapped",
		"nbd":                         "socket",
		"smart extra":                 "usage",
	} {
		drive.AwaitVacancy()
		if _, err := npihost(t.Context(), drive, "ab", line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", line, err, want)
		}
	}
	drive.AwaitVacancy()
	if got, err := npihost(t.Context(), drive, "", "read --length 8"); got != "precious" {
		t.Errorf("the data became %q (%v)", got, err)
	}
}

func TestAFailedVerifyReportsItsSeed(t *testing.T) {
	drive := hosttest.Start(t, hosttest.Config{})
	drive.Gate.Fail(nvme.WriteFault)
	if output, err := npihost(t.Context(), drive, "", "verify --force --seed 77"); err == nil || !strings.Contains(output, "FAILED") || !strings.Contains(output, "77") {
		t.Errorf("got %v after:\n%s", err, output)
	}
}

func TestNBDEndsWhenTheDriveGoes(t *testing.T) {
	drive := hosttest.Start(t, hosttest.Config{})
	socket, result := filepath.Join(drive.Dir, "nbd"), make(chan error)
	go func() {
		_, err := npihost(t.Context(), drive, "", "nbd --socket "+socket)
		result <- err
	}()
	var conn net.Conn
	hosttest.Eventually(t, "it listens", func() bool {
		conn, _ = net.Dial("unix", socket)
		return conn != nil
	})
	defer conn.Close()
	drive.Close()
	const chooseExport, flush = "\x00\x00\x00\x03IHAVEOPT\x00\x00\x00\x01\x00\x00\x00\x00", "\x25\x60\x95\x13\x00\x00\x00\x03"
	_, err := conn.Write(append([]byte(chooseExport+flush), make([]byte, 20)...))
	hosttest.Must(t, err)
	if err := <-result; err == nil || !strings.Contains(err.Error(), "closed the connection") {
		t.Errorf("got %v", err)
	}
}
