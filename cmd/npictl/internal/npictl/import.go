package npictl

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/cmd/npictl/internal/importer"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (a *app) importCommand() *cobra.Command {
	var layout npidv1.TweakLayout
	spdk := a.importLeaf(&cobra.Command{
		Use: "spdk FILE", Short: "Convert what SPDK's save_config wrote; it needs no daemon",
		Example: "  npictl import spdk spdk.json --key-dir /etc/npid/keys > card.yaml",
	}, "the file from save_config", func(_ context.Context, result *importer.Result, name string) error {
		text, err := a.readInput(name)
		if err != nil {
			return err
		}
		return result.SPDK(text, layout)
	})
	enumFlag(spdk, &layout, "layout", "the tweak layout of every encrypted volume, if not as the file implies")

	nvmeCLI := a.importLeaf(&cobra.Command{
		Use: "nvme-cli FOLDER", Short: "Convert hostnqn, hostid, discovery.conf and config.json; the daemon asks the targets for their volumes",
		Example: "  npictl import nvme-cli /etc/nvme > card.yaml",
	}, "nvme-cli's folder, such as /etc/nvme", func(ctx context.Context, result *importer.Result, folder string) error {
		if _, err := a.client.GetStatus(ctx, &npidv1.GetStatusRequest{}); err != nil {
			return err
		}
		return result.NVMeCLI(func(name string) ([]byte, error) { return a.readInput(filepath.Join(folder, name)) },
			func(c *npidv1.Connection) ([]*npidv1.RemoteSubsystem, error) {
				reply, err := a.client.Discover(ctx, &npidv1.DiscoverRequest{Connection: c})
				return reply.GetSubsystems(), err
			})
	})
	return group("import", "Turn the configuration of SPDK or nvme-cli into a file for apply", spdk, nvmeCLI)
}

func (a *app) importLeaf(cmd *cobra.Command, what string, convert func(context.Context, *importer.Result, string) error) *cobra.Command {
	keyDir := cmd.Flags().String("key-dir", "", "the `folder` in which to write the keys that the source holds, a file for each")
	return a.leaf(cmd, operand{what: what}, func(ctx context.Context, source string) error {
		folder, err := filepath.Abs(*keyDir)
		if err != nil {
			return err
		}
		result := &importer.Result{KeyFolder: folder}
		if err := convert(ctx, result, source); err != nil {
			return inFile(source, err)
		}
		if len(result.Devices) == 0 { // An empty file would prune everything.
			a.warnOf(result.Notes)
			return inFile(source, errors.New("it has nothing that can be carried"))
		}
		if len(result.Secrets) > 0 && *keyDir == "" {
			return usagef("%s holds keys, and an apply file holds none; give --key-dir, outside version control", source)
		}
		for _, path := range slices.Sorted(maps.Keys(result.Secrets)) {
			if err := writeSecret(path, result.Secrets[path]); err != nil {
				return fmt.Errorf("--key-dir: %w", err)
			}
		}
		return a.printFile(result.Devices, result.Notes)
	})
}

// writeSecret accepts the file of an earlier import, and replaces no other.
func writeSecret(path, secret string) error {
	if present, _ := os.ReadFile(path); string(present) == secret+"\n" {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return writeNewFile(path, []byte(secret+"\n"))
}
