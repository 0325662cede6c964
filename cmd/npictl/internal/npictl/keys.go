package npictl

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/spf13/cobra"

	"github.com/npid-project/npid/internal/keytext"
	"github.com/npid-project/npid/nvme/auth"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const maxKeyFileBytes = 16 << 10

// keyForm finds a key that was typed where a file name belongs. It spares the 32 digits of an NGUID.
var keyForm = regexp.MustCompile(`(?i)(DHHC-1|NVMeTLSkey-\d):\d\d:[a-z0-9+/=]{20,}:?|[0-9a-f]{64,}|[a-z0-9+/]{43,}==?`)

func hideKeys(text string) string { return keyForm.ReplaceAllString(text, "[redacted]") }

// readKeyFile reads the file that a flag names, or standard input for "-".
func (a *app) readKeyFile(flag, path string) ([]byte, error) {
	source := a.stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil && keyForm.MatchString(path) {
			return nil, usagef("--%s takes a file, or - for standard input, not the key: other users can see a command line", flag)
		} else if err != nil {
			return nil, fmt.Errorf("--%s: %w", flag, err)
		}
		defer file.Close()
		source = file
	} else if a.stdinTaken {
		return nil, usagef("only one key can come from standard input")
	}
	a.stdinTaken = a.stdinTaken || path == "-"
	content, err := io.ReadAll(io.LimitReader(source, maxKeyFileBytes+1))
	if err == nil && len(content) > maxKeyFileBytes {
		err = errors.New("too large to be a key file")
	}
	if err != nil {
		return nil, fmt.Errorf("--%s: %w", flag, err)
	}
	return content, nil
}

// readFabricKey returns a DHHC-1 or NVMeTLSkey-1 key as one line, or "" for no path.
func readFabricKey[K any](a *app, flag, path string, parse func(string) (*K, error)) (string, error) {
	if path == "" {
		return "", nil
	}
	content, err := a.readKeyFile(flag, path)
	if err != nil {
		return "", err
	}
	if _, err := parse(string(content)); err != nil {
		return "", fmt.Errorf("--%s: %w", flag, err)
	}
	return auth.Line(string(content))
}

func (a *app) readVolumeKey(path string) (*npidv1.Key, error) {
	content, err := a.readKeyFile("key-file", path)
	if err != nil {
		return nil, err
	}
	key, key2, err := keytext.Pair(content)
	if err != nil {
		return nil, fmt.Errorf("--key-file: %w; `npictl volume new-key` makes a key", err)
	}
	return &npidv1.Key{Key: key, Key2: key2}, nil
}

func (a *app) newKeyCommand() *cobra.Command {
	var bits int
	cmd := &cobra.Command{
		Use: "new-key FILE", Short: "Write a random AES-XTS key to a new file",
		Args: operand{what: "a name for the new file"}.check,
		RunE: func(_ *cobra.Command, args []string) error {
			a.started = true
			if bits != 128 && bits != 256 {
				return usagef("--bits must be 128 or 256")
			}
			key := make([]byte, 2*bits/8)
			rand.Read(key)
			if args[0] == "-" {
				_, err := fmt.Fprintf(a.stdout, "%x\n", key)
				return err
			}
			if err := writeNewFile(args[0], fmt.Appendf(nil, "%x\n", key)); err != nil {
				return err
			}
			if a.json {
				return a.printJSON(map[string]any{"file": args[0], "key_bits": bits})
			}
			a.printf("Wrote an AES-%d-XTS key to %s. Keep a copy: the data cannot be read without it.", bits, args[0])
			return nil
		},
	}
	cmd.Flags().IntVar(&bits, "bits", 256, "the AES key size: 128 or 256")
	return cmd
}

// writeNewFile returns once the file would survive a power cut.
func writeNewFile(path string, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s already exists and may hold a volume's only key; choose another name", path)
	} else if err != nil {
		return err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
