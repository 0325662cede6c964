package stack

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/exports"
)

// ranks lists the product's packages from the lowest up. Each may import only those before it.
var ranks = strings.Fields(`
	internal/uring
	internal/invariants internal/list internal/yamlhint internal/commit internal/crc32c internal/prefetch internal/ffdhe internal/dirlock internal/acl internal/logqueue internal/version internal/keytext
	proto/sma/nvme proto/sma/nvmf proto/sma/nvmf_tcp proto/sma/virtio_blk proto/sma proto/npid/v1
	nvme nvme/auth internal/reservation internal/windowfile
	accel/xts internal/compressed accel accel/lookaside/internal/engine accel/lookaside
	poller poller/balance
	handover internal/portfilter
	hostmem
	tcp/pdu tcp/internal/psktls tcp
	bdev bdev/intent bdev/remote/linkwatch bdev/remote
	crypto crypto/luks internal/convert
	nvmf nvmf/tcptarget npi/internal/crash npi npi/vfiouser npi/window vhost
	internal/control/keyservice internal/control/content
	internal/control/store internal/control/config internal/control/datapath internal/control/metrics
	internal/control/qmp internal/control/model internal/control/api internal/control/opi
	sma
	internal/daemon
	internal/target internal/host/vfio internal/host/virtio internal/host internal/host/workload
	cmd/npid/internal/supervise cmd/npid/internal/demo cmd/npid
	cmd/npictl/internal/fleet cmd/npictl/internal/importer cmd/npictl/internal/npictl cmd/npictl
	cmd/npihost/internal/nbd cmd/npihost/internal/ublk cmd/npihost/internal/report cmd/npihost
`)

// strangers are lower packages, with those below their folders, of which a folder must still know nothing.
var strangers = map[string][]string{
	"accel":  {"nvme"},
	"crypto": {"tcp", "bdev/remote"},
	"nvmf":   {"bdev/remote", "crypto"},
	"npi":    {"tcp", "bdev", "crypto"},
	"vhost":  {"tcp", "bdev/remote", "crypto", "nvmf", "npi"},
	// The model serves every API alike.
	"internal/control/model": {"google.golang.org/grpc", "proto/sma"},
	// A host that shared the controller's code could share its mistakes.
	"internal/host": {"nvmf", "npi", "vhost"},
}

// rank puts the packages that serve only tests above all others, so that the product cannot import one.
func rank(folder string) int {
	if within(folder, "test") || strings.HasSuffix(folder, "test") {
		return len(ranks)
	}
	return slices.Index(ranks, folder)
}

func within(folder, parent string) bool { return strings.HasPrefix(folder+"/", parent+"/") }

func TestImportsRunOneWay(t *testing.T) {
	for folder, imports := range importsByFolder(t) {
		if rank(folder) < 0 {
			t.Errorf("%s has no rank; add it to ranks, after all that it imports", folder)
			continue
		}
		for _, imported := range imports {
			other, ours := strings.CutPrefix(imported, exports.Module)
			if ours && rank(other) > rank(folder) {
				t.Errorf("%s imports %s, which ranks above it", folder, other)
			}
			standard := !strings.Contains(imported, ".")
			if !standard && rank(folder) < len(ranks) && isStranger(folder, other) {
				t.Errorf("%s imports %s, of which it should know nothing", folder, other)
			}
		}
	}
}

func isStranger(folder, other string) bool {
	for parent, list := range strangers {
		if within(folder, parent) && slices.ContainsFunc(list, func(stranger string) bool { return within(other, stranger) }) {
			return true
		}
	}
	return false
}

// importsByFolder reads every file but tests, whatever its build tags.
func importsByFolder(t *testing.T) map[string][]string {
	t.Helper()
	imports := map[string][]string{}
	must(t, fs.WalkDir(os.DirFS("../.."), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && slices.Contains([]string{".git", "bin", "dist", "testdata"}, entry.Name()) {
			return fs.SkipDir
		}
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), "../../"+name, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		list := imports[path.Dir(name)]
		for _, spec := range file.Imports {
			list = append(list, strings.Trim(spec.Path.Value, `"`))
		}
		slices.Sort(list)
		imports[path.Dir(name)] = slices.Compact(list)
		return nil
	}))
	if !slices.Contains(imports["nvmf"], exports.Module+"bdev") {
		t.Fatal("the walk missed the module's source")
	}
	return imports
}
