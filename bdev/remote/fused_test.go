package remote

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/nvme"
)

// swap replaces blocks that are filled with one byte each.
func swap(lba uint64, fill byte, expected ...byte) *hostIO {
	io := write(lba, uint32(len(expected)), fill)
	io.Op = bdev.OpCompareAndWrite
	for _, each := range expected {
		io.expected.Bytes = append(io.expected.Bytes, bytes.Repeat([]byte{each}, blockBytes)...)
	}
	return io
}

func encrypted(t testing.TB, v *Volume) bdev.Device {
	key, err := crypto.NewKey(bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32))
	must(t, err)
	top, err := crypto.NewDevice(v, key, crypto.Plain64)
	must(t, err)
	return top
}

func (w *world) attachEncrypted(p *simPort) *drive {
	v := w.attach(directSpec(p)).Volume
	return w.open(v, encrypted(w.t, v))
}

func (p *simPort) pairsSeen() (count int) {
	for _, command := range p.io {
		if command.Fuse() != 0 {
			count++
		}
	}
	return count
}

const miscompare = nvme.CompareFailure | nvme.DoNotRetry

func TestCompareAndWriteTakesEveryMixOfZeroes(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		d := w.attachEncrypted(w.newPort())
		const blocks, mixes = 3, 3 * 3 * 3 // Each block is deallocated, written with zeroes, or written with data.
		for mix := range mixes {
			d.atOnce(newIO(bdev.OpDeallocate, 0, blocks))
			holds := make([]byte, blocks)
			for lba, forms := uint64(0), mix; lba < blocks; lba, forms = lba+1, forms/3 {
				if holds[lba] = byte(forms % 3 / 2); forms%3 > 0 {
					d.atOnce(write(lba, 1, holds[lba]))
				}
			}
			for wrong := range holds {
				expected := slices.Clone(holds)
				expected[wrong] ^= 1
				d.expect(d.start(swap(0, 8, expected...)), miscompare, 0, 0)
			}
			d.atOnce(swap(0, 9, holds...))
			wantFilled(t, d.atOnce(read(0, blocks)).memory.Bytes, 9)
			if bytes.Contains(w.disk.data, bytes.Repeat([]byte{9}, 16)) {
				t.Fatal("the target got plaintext")
			}
		}
	})
}

func TestCompareAndWriteSurvivesAChangeBetweenFormsOfZeroes(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		d := w.attachEncrypted(p)
		d.atOnce(write(0, 1, 0))
		p.once(nvme.OpWrite, func(*simCommand) { clear(w.disk.data) }) // Another card deallocates it after our read.
		d.atOnce(swap(0, 9, 0))

		d.atOnce(write(0, 1, 0))
		p.once(nvme.OpWrite, func(*simCommand) { w.disk.data[0]++ })
		d.expect(d.start(swap(0, 9, 0)), miscompare, 0, 0)
	})
}

func TestCompareAndWriteOfUnknownFateIsFencedAndNotSentAgain(t *testing.T) {
	for name, interrupt := range map[string]func(*drive, *simPort, *hostIO){
		"cut":    func(d *drive, p *simPort, _ *hostIO) { d.world.cut(p) },
		"cancel": func(d *drive, _ *simPort, io *hostIO) { d.cancel(io) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p := w.newPort()
				d := w.attach(directSpec(p))
				p.once(nvme.OpWrite, func(c *simCommand) { c.delay = 3 * time.Second })
				io := d.start(swap(0, 9, 0))
				interrupt(d, p, io)
				d.expect(io, bdev.UnknownFate, 0, time.Second)
				wantFilled(t, d.expect(d.start(read(0, 1)), nvme.Success, 2*time.Second, 2*fenceTime).memory.Bytes, 9)
				if p.pairsSeen() != 1 {
					t.Errorf("the target got %d pairs", p.pairsSeen())
				}
			})
		})
	}
}

func TestCompareAndWriteIsSentAgainOnlyIfItDidNotRun(t *testing.T) {
	for answer, want := range map[nvme.Status]nvme.Status{
		nvme.ANATransition: nvme.Success, nvme.TransientTransportError: nvme.Success,
		nvme.InternalPathError: bdev.UnknownFate, nvme.AbortRequested: bdev.UnknownFate, nvme.InternalError: bdev.UnknownFate,
		nvme.WriteFault: nvme.WriteFault | nvme.DoNotRetry,
	} {
		simulate(t, func(_ *testing.T, w *world) {
			p := w.newPort()
			d := w.attach(directSpec(p))
			p.once(nvme.OpWrite, func(c *simCommand) { c.status = answer })
			d.expect(d.start(swap(0, 9, 0)), want, 0, time.Second)
		})
	}
}

func TestDurableCompareAndWriteIsNotRepeatedForAFailedFlush(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		d, io := w.attach(directSpec(p)), swap(0, 9, 0)
		io.FUA = true
		p.once(nvme.OpFlush, func(c *simCommand) { c.status = nvme.InternalPathError })
		d.expect(d.start(io), bdev.UnknownFate, 0, time.Second)
	})
}

func TestCompareAndWriteIsOfferedOnlyIfEveryPathHasIt(t *testing.T) {
	for want, identify := range map[uint32]func(*nvme.IdentifyController){
		0:              func(id *nvme.IdentifyController) { id.FUSES = 0 },
		1:              func(id *nvme.IdentifyController) { id.ACWU = 0 },
		simFusedBlocks: func(id *nvme.IdentifyController) { id.ACWU = 1000 },
	} {
		simulate(t, func(t *testing.T, w *world) {
			first, second := w.newPort(), w.newPort()
			second.identify = identify
			d := w.attach(directSpec(first, second))
			if w.run(time.Second); d.Info().CompareAndWrite != want {
				t.Errorf("%d blocks are offered, want %d", d.Info().CompareAndWrite, want)
			}
		})
	}
}

func TestCompareAndWriteGetsTwoIDsBesideABusyNeighbour(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		drives, next := w.attachNeighbours(p, 2), time.Now()
		p.intercept = func(c *simCommand) {
			if c.NSID == 1 { // One id comes free at a time, too soon for the neighbour to count as slow.
				next = next.Add(100 * time.Microsecond)
				c.delay = time.Until(next)
			}
		}
		drives[0].flood(1000)
		w.settle()
		drives[1].expect(drives[1].start(swap(0, 9, 0)), nvme.Success, 0, time.Millisecond)
	})
}

func TestCompareAndWriteThatAReservationRefusesEndsAtOnce(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		const conflict = nvme.ReservationConflict | nvme.DoNotRetry
		p := w.newPort()
		d := w.attachEncrypted(p)
		p.once(nvme.OpWrite, func(c *simCommand) { c.status = conflict })
		d.expect(d.start(swap(0, 9, 0)), conflict, 0, time.Second)
		d.atOnce(swap(0, 9, 0))
	})
}

func TestWriteThatRanDespiteItsCompareIsNoSuccess(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.once(nvme.OpWrite, func(c *simCommand) { c.partner.status = nvme.CompareFailure })
		d.expect(d.start(swap(0, 9, 0)), bdev.UnknownFate, 0, time.Second)
	})
}

// A host learns by reading that such a pair ran, and then does not write again.
func TestFlushCoversAPairOfUnknownFateThatRan(t *testing.T) {
	for name, interrupted := range map[string]uint8{"before its answer": nvme.OpWrite, "before its flush": nvme.OpFlush} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				ports := []*simPort{w.newPort(), w.newPort()}
				w.disk.withVolatileCache()
				spec := directSpec(ports...)
				spec.Policy = RoundRobin
				d := w.attach(spec)
				w.run(time.Second)
				d.atOnce(flush())
				for _, p := range ports {
					p.once(interrupted, func(c *simCommand) {
						ports[0].intercept, ports[1].intercept = nil, nil
						if c.delay = time.Millisecond; c.Opcode == nvme.OpFlush {
							c.status = nvme.InternalError
						}
					})
				}
				d.cancel(d.start(forced(swap(0, 9, 0))))
				w.run(10 * time.Millisecond)
				wantFilled(t, w.disk.data[:blockBytes], 9)
				d.atOnce(flush())
				if ports[0].live()[0].unflushed+ports[1].live()[0].unflushed != 0 {
					t.Error("the flush missed the controller that has the pair's data")
				}
			})
		})
	}
}

func TestCompareAndWriteFollowsTheNamespacesUnit(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		for _, step := range []struct {
			nsfeat       uint8
			nacwu, nabsn uint16
			want         uint32
		}{
			{nvme.NSFEATAtomicSizes, 1, 0, 2}, {0, 1, 0, simFusedBlocks}, {nvme.NSFEATAtomicSizes, 3, 7, 1},
			{nvme.NSFEATAtomicSizes, 0, 0, simFusedBlocks},
		} {
			p.describe = func(id *nvme.IdentifyNamespace) { id.NSFEAT, id.NACWU, id.NABSN = step.nsfeat, step.nacwu, step.nabsn }
			p.announce(1)
			if w.run(time.Second); d.Info().CompareAndWrite != step.want {
				t.Fatalf("%d blocks are offered after %+v", d.Info().CompareAndWrite, step)
			}
			if step.want < simFusedBlocks {
				d.expect(d.start(swap(0, 9, make([]byte, step.want+1)...)), nvme.InvalidField|nvme.DoNotRetry, 0, 0)
			}
		}
	})
}

func TestCompareAndWriteIsNotSentToAStandbyThatLacksIt(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		active, standby := w.newPort(), w.newPort()
		active.ana, standby.ana = ANAOptimized, ANAInaccessible
		standby.identify = func(id *nvme.IdentifyController) { id.FUSES = 0 }
		d := w.attach(directSpec(active, standby))
		d.atOnce(swap(0, 1, 0))
		active.setANA(ANAInaccessible)
		waiting := d.start(swap(0, 2, 1))
		standby.setANA(ANAOptimized)
		d.expect(waiting, nvme.InvalidField|nvme.DoNotRetry, 0, time.Second)
		if w.run(time.Second); standby.pairsSeen() != 0 || d.Info().CompareAndWrite != 0 {
			t.Errorf("the standby got %d pairs, and %d blocks are offered", standby.pairsSeen(), d.Info().CompareAndWrite)
		}
	})
}
