package vfiouser

import (
	"testing"

	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
)

// releasedClient is the client of testdata/format1.gz, which release ebb7979 wrote after these steps.
// It has run one command, and has yet to send the rest of a message that came with a descriptor.
func releasedClient(t *testing.T, d *daemon) (q *adminQueue, rest []byte) {
	q = d.attach(t).enable()
	q.complete()
	fd, _ := newMemory(t, nvme.PageBytes)
	wire := message(77, commandDMAMap, 0, mapBody(1<<20, nvme.PageBytes))
	q.write(wire[:20], fd)
	eventually(t, "the bytes to be consumed", func() (consumed bool) {
		d.server.home.Call(func() { consumed = d.server.state.unhandled() == 20 })
		return consumed
	})
	return q, wire[20:]
}

func TestConnectionOfFormat1CarriesOn(t *testing.T) {
	d := startDaemon(t, Options{})
	q, rest := releasedClient(t, d)
	d.restart(t, func() { d.store = npitest.Leave(t, d.store, "f.state", npitest.ReleasedBlock(t)) })
	q.write(rest)
	equal(t, "the reply", q.receive().header, header{id: 77, command: commandDMAMap, size: headerBytes, flags: flagReply})
	equal(t, "the size mapped", d.server.Status().MappedBytes, 3*nvme.PageBytes)
	q.complete()
}

func TestSavedLayout(t *testing.T) { npitest.PinLayout[state](t, "link", stateMagic>>24) }
