//go:build compat

package compat

import (
	"net"
	"strconv"
	"testing"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/test/internal/rig"
)

// The release knows nothing of OPI, and must both read and write the state file without harm to its resources.
func TestReleaseKeepsOPIResources(t *testing.T) {
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		volumes, daemon := rig.StartTarget(t, 1), rig.StartDaemon(t, rig.Options{})
		conn, err := grpc.NewClient("unix:"+daemon.Socket, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
		must(t, err)
		defer conn.Close()
		remotes := pb.NewNvmeRemoteControllerServiceClient(conn)
		remote, err := remotes.CreateNvmeRemoteController(rig.Context(t), &pb.CreateNvmeRemoteControllerRequest{
			NvmeRemoteController: &pb.NvmeRemoteController{Multipath: pb.NvmeMultipath_NVME_MULTIPATH_DISABLE},
		})
		must(t, err)
		address, portText, _ := net.SplitHostPort(volumes.Address)
		port, _ := strconv.ParseInt(portText, 10, 64)
		path, err := remotes.CreateNvmePath(rig.Context(t), &pb.CreateNvmePathRequest{Parent: remote.Name, NvmePath: &pb.NvmePath{
			Trtype: pb.NvmeTransportType_NVME_TRANSPORT_TYPE_TCP, Traddr: address, Fabrics: &pb.FabricsPath{Trsvcid: port, Subnqn: target.DefaultNQN},
		}})
		must(t, err)

		daemon.Switch(t, release)
		daemon.CreateDevice(t, rig.Function(0))
		daemon.Switch(t, "")
		_, err = remotes.GetNvmePath(rig.Context(t), &pb.GetNvmePathRequest{Name: path.Name})
		must(t, err)
	})
}
