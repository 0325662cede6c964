package npictl

import (
	"context"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// secretFlags has the flag that names each secret's file, by the path of its field in a volume's spec.
var secretFlags = map[string]string{
	"encryption.key":                              "key-file",
	"encryption.luks2.passphrase":                 "passphrase-file",
	"connection.authentication.host_secret":       "host-secret-file",
	"connection.authentication.controller_secret": "controller-secret-file",
	"connection.tls.key":                          "tls-key-file",
}

// secretFiles returns the files that a command's secrets came from, for an export to name. A pipe is no such file.
func secretFiles(cmd *cobra.Command) map[string]string {
	files := map[string]string{}
	for field, name := range secretFlags {
		flag := cmd.Flag(name)
		if flag == nil || !flag.Changed || flag.Value.String() == "-" {
			continue
		}
		path, err := filepath.Abs(flag.Value.String())
		if info, missing := os.Stat(path); err == nil && missing == nil && info.Mode().IsRegular() {
			files[field] = path
		}
	}
	return files
}

// noteSecretFiles follows a change that has succeeded, so it only warns.
func (a *app) noteSecretFiles(ctx context.Context, cmd *cobra.Command, id string) {
	if files := secretFiles(cmd); len(files) > 0 {
		if _, err := a.client.SetSecretFiles(ctx, &npidv1.SetSecretFilesRequest{VolumeId: id, SecretFiles: files}); err != nil {
			a.warn([]string{"an export will not name the secret's file: " + err.Error()})
		}
	}
}
