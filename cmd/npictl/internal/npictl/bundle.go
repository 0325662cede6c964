package npictl

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/version"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// maxBundlePart bounds the metrics, and the log.
const maxBundlePart = 64 << 20

// bundlePart is one file of a support bundle.
type bundlePart struct {
	name    string
	collect func(context.Context) ([]byte, error)
}

func (a *app) bundleCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "support-bundle [FILE]", Short: "Collect the state, logs and metrics in a .tar.gz, with no secret",
		Long: "Collect the state, logs and metrics in a .tar.gz, with no secret.\n\nRun it on the daemon's machine. What cannot be had is left out, with a warning.",
	}
	metrics := cmd.Flags().String("metrics", "127.0.0.1:9464", "the `host:port` of the daemon's metrics")
	logFile := cmd.Flags().String("log-file", "", "take the log from this `file`, and not from the journal")
	return a.leaf(cmd, operand{what: "the file to write", optional: true}, func(ctx context.Context, path string) error {
		path = cmp.Or(path, time.Now().UTC().Format("npid-support-20060102-150405.tar.gz"))
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		if err := errors.Join(a.writeBundle(ctx, file, a.bundleParts(*metrics, *logFile)), file.Close(), ctx.Err()); err != nil {
			return errors.Join(err, os.Remove(path))
		}
		if a.json {
			return a.printJSON(map[string]string{"file": path})
		}
		a.printf("Wrote %s.", path)
		return nil
	})
}

// bundleParts has neither the state file nor the configuration file, since both may hold secrets. No reply does.
func (a *app) bundleParts(metrics, logFile string) []bundlePart {
	return []bundlePart{
		{"status.json", func(ctx context.Context) ([]byte, error) {
			return replyText(a.client.GetStatus(ctx, &npidv1.GetStatusRequest{}))
		}},
		{"devices.json", func(ctx context.Context) ([]byte, error) {
			return replyText(a.client.ListDevices(ctx, &npidv1.ListDevicesRequest{}))
		}},
		{"volumes.json", func(ctx context.Context) ([]byte, error) {
			return replyText(a.client.ListVolumes(ctx, &npidv1.ListVolumesRequest{}))
		}},
		{"stats.json", func(ctx context.Context) ([]byte, error) { return replyText(a.readStats(ctx, "")) }},
		{"metrics.txt", func(ctx context.Context) ([]byte, error) { return scrapeMetrics(ctx, metrics) }},
		{"log.txt", func(ctx context.Context) ([]byte, error) {
			if logFile != "" {
				return readLogTail(logFile)
			}
			return readJournal(ctx)
		}},
	}
}

// writeBundle goes on without what it cannot get, because a daemon that is down is when a bundle is needed most.
func (a *app) writeBundle(ctx context.Context, w io.Writer, parts []bundlePart) error {
	compressed := gzip.NewWriter(w)
	archive := tar.NewWriter(compressed)
	add := func(name, text string) error {
		text = hideKeys(text)
		if err := archive.WriteHeader(&tar.Header{Name: "npid-support/" + name, Mode: 0o600, Size: int64(len(text)), ModTime: time.Now()}); err != nil {
			return err
		}
		_, err := io.WriteString(archive, text)
		return err
	}
	about := []string{fmt.Sprintf("Made by npictl %s at %s.", version.String(), time.Now().Format(time.RFC3339))}
	for _, part := range parts {
		bounded, cancel := context.WithTimeout(ctx, a.connection.timeout)
		content, err := part.collect(bounded)
		cancel()
		if err != nil {
			missing := hideKeys(fmt.Sprintf("%s is left out: %v", part.name, err))
			a.warn([]string{printable(missing)})
			about = append(about, missing)
		} else if err := add(part.name, string(content)); err != nil {
			return err
		}
	}
	return errors.Join(add("about.txt", strings.Join(about, "\n")+"\n"), archive.Close(), compressed.Close())
}

func replyText(reply proto.Message, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return json.MarshalIndent(asJSON(reply), "", "  ")
}

func scrapeMetrics(ctx context.Context, address string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	if err != nil {
		return nil, err
	}
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %s", address, reply.Status)
	}
	return io.ReadAll(io.LimitReader(reply.Body, maxBundlePart))
}

func readJournal(ctx context.Context) ([]byte, error) {
	log, err := exec.CommandContext(ctx, "journalctl", "--unit=npid", "--lines=50000", "--output=short-iso-precise", "--no-pager", "--quiet").Output()
	if err != nil || len(log) == 0 {
		return nil, fmt.Errorf("journalctl: %w; use sudo, or give --log-file", cmp.Or(err, errors.New("no line of npid's is visible")))
	}
	return log, nil
}

func readLogTail(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	_, _ = file.Seek(-maxBundlePart, io.SeekEnd) // A shorter file is read from its start.
	return io.ReadAll(io.LimitReader(file, maxBundlePart))
}
