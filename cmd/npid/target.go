package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/target"
)

func newTargetCommand() *cobra.Command {
	var settings target.Config
	var namespaces []string
	command := &cobra.Command{
		Use:   "target",
		Short: "Serve volumes in memory or files over NVMe/TCP",
		Long: `Serve volumes in memory or files over NVMe/TCP, with discovery on the same port.

Each --namespace is a list of these, with commas between:

  size=SIZE        required for memory and for a new file
  file=PATH        default: memory, which is lost on exit
  block-size=N     512 or 4096 (default)
  uuid=UUID        default: random; a file's is kept in PATH.uuid
  read-only

The target has no authentication and no TLS.`,
		Example: `  npid target
  npid target --namespace file=disk.img,size=10G --namespace size=256M,block-size=512`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			for _, text := range namespaces {
				namespace, err := parseNamespace(text)
				if err != nil {
					return fmt.Errorf("--namespace %s: %w", text, err)
				}
				settings.Namespaces = append(settings.Namespaces, namespace)
			}
			return runTarget(command, settings)
		},
	}
	flags := command.Flags()
	flags.StringArrayVar(&settings.Listen, "listen", []string{"127.0.0.1:4420"}, "`HOST:PORT` to listen at; repeatable")
	flags.StringArrayVar(&namespaces, "namespace", []string{"size=1G"}, "a volume's `SETTINGS`; repeatable")
	flags.StringVar(&settings.NQN, "nqn", target.DefaultNQN, "the subsystem's `NQN`")
	flags.StringArrayVar(&settings.Hosts, "allow-host", nil, "a host `NQN` that may connect; repeatable (default: any host)")
	flags.IntVar(&settings.Pollers, "pollers", 1, "number of pollers")
	flags.DurationVar(&settings.Spin, "spin", 0, "how long a poller looks for more work before it sleeps (default 100µs)")
	return command
}

func runTarget(command *cobra.Command, settings target.Config) error {
	if settings.Pollers < 1 {
		return errors.New("--pollers must be at least 1")
	}
	encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
	settings.Log = zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(command.ErrOrStderr())), zap.InfoLevel))
	t, err := target.Start(settings)
	if err != nil {
		return err
	}
	describeTarget(command.OutOrStdout(), t)
	<-command.Context().Done()
	return t.Close()
}

func parseNamespace(text string) (namespace target.Namespace, err error) {
	var size, blockSize config.Size
	for setting := range strings.SplitSeq(text, ",") {
		switch key, value, _ := strings.Cut(setting, "="); {
		case key == "size":
			err = size.UnmarshalText([]byte(value))
		case key == "block-size":
			err = blockSize.UnmarshalText([]byte(value))
		case key == "uuid":
			err = namespace.UUID.UnmarshalText([]byte(value))
		case key == "file" && value != "":
			namespace.Path = value
		case setting == "read-only":
			namespace.ReadOnly = true
		default:
			err = errors.New("want size=SIZE, file=PATH, block-size=N, uuid=UUID or read-only")
		}
		if err != nil {
			return namespace, fmt.Errorf("%q: %w", setting, err)
		}
	}
	if size == 0 && namespace.Path == "" {
		return namespace, errors.New("a volume in memory needs a size")
	}
	namespace.Bytes, namespace.BlockBytes = uint64(size), int(blockSize)
	return namespace, nil
}

func describeTarget(out io.Writer, t *target.Target) {
	for _, port := range t.Ports {
		fmt.Fprintf(out, "Serving %s at %s\n", t.NQN(), port.Addr())
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nNSID\tUUID\tBYTES\tBLOCK\tSTORED IN")
	for i, namespace := range t.Namespaces {
		place := cmp.Or(namespace.Path, "memory")
		if namespace.ReadOnly {
			place += " (read-only)"
		}
		fmt.Fprintf(table, "%d\t%s\t%d\t%d\t%s\n", i+1, namespace.UUID, namespace.Bytes, namespace.BlockBytes, place)
	}
	table.Flush()

	address := t.Ports[0].Addr()
	host, endpoint := address.Addr().String(), address.String()
	if address.Addr().IsUnspecified() {
		host, endpoint = "ADDRESS", fmt.Sprintf("ADDRESS:%d", address.Port())
	}
	fmt.Fprintf(out, "\nAttach to a device:  npictl volume attach %s --device pf0vf0 --discovery %s\n", t.Namespaces[0].UUID, endpoint)
	fmt.Fprintf(out, "Connect from Linux:  nvme connect -t tcp -a %s -s %d -n %s\n", host, address.Port(), t.NQN())
}
