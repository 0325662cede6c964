package main

import (
	"context"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const blockBytes = 512

// sliceDevice keeps its blocks in a slice.
type sliceDevice []byte

func (d sliceDevice) Info() bdev.Info {
	return bdev.Info{BlockBytes: blockBytes, Blocks: uint64(len(d) / blockBytes)}
}

func (d sliceDevice) Open(p *poller.Poller) bdev.Channel { return sliceChannel{d, p} }
func (sliceDevice) Close(context.Context) error          { return nil }

type sliceChannel struct {
	blocks []byte
	poller *poller.Poller
}

func (c sliceChannel) Submit(r *bdev.Request) {
	if r.Op == bdev.OpFlush {
		r.Done(nvme.Success)
		return
	}
	if r.Op == bdev.OpRead {
		r.Data.Reverse()
	}
	r.Data.Bind(c.blocks[r.LBA*blockBytes:][:r.Blocks*blockBytes])
	r.Data.Finish(func(err error) { r.Done(bdev.StatusOf(err)) })
}

func (c sliceChannel) Cancel(*bdev.Request) { c.poller.Accel().Drain() }
func (sliceChannel) Close()                 {}
