// This program is built as a module of its own. It serves its own block device
// over NVMe/TCP, writes its standard input there as a host, and prints what the
// device then holds, and what the host reads back.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/poller"
)

const lba = 7

var volumeID = [16]byte{1}

func main() {
	p, err := poller.Start(poller.Config{})
	check(err)
	device := make(sliceDevice, 1<<20)
	address := serve(p, device)

	volume, err := remote.NewFabric(remote.Config{Pollers: []*poller.Poller{p}}).Attach(context.Background(), remote.Spec{
		ID: volumeID, HostNQN: "nqn.2026-01.com.example:host", Discovery: []remote.Endpoint{{Address: address}},
	})
	check(err)
	var channel bdev.Channel
	p.Call(func() { channel = volume.Open(p) })

	written, err := io.ReadAll(os.Stdin)
	check(err)
	read := make([]byte, len(written))
	transfer(p, channel, bdev.OpWrite, written)
	transfer(p, channel, bdev.OpRead, read)
	fmt.Printf("stored %s\nread %s\n", []byte(device[lba*blockBytes:][:len(written)]), read)
}

func serve(p *poller.Poller, device bdev.Device) (address string) {
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: "nqn.2026-01.com.example:outside"})
	check(err)
	check(subsystem.AddNamespace(1, volumeID, device))
	server, err := tcptarget.NewServer(tcptarget.Config{Pollers: []*poller.Poller{p}})
	check(err)
	check(server.AddSubsystem(subsystem, tcptarget.Access{AnyHost: true}))
	port, err := server.Listen("127.0.0.1:0")
	check(err)
	return port.Addr().String()
}

func transfer(p *poller.Poller, channel bdev.Channel, op bdev.Op, data []byte) {
	outcome := make(chan nvme.Status, 1)
	r := &bdev.Request{Op: op, LBA: lba, Blocks: uint32(len(data) / blockBytes), Done: func(s nvme.Status) { outcome <- s }}
	p.Post(func() {
		r.Data.Begin(p.Accel(), len(data))
		r.Data.AppendCopy(&accel.Region{Bytes: data})
		channel.Submit(r)
	})
	check((<-outcome).Err())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
