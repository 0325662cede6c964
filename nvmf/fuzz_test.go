package nvmf_test

import (
	"slices"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

// What a step of a fuzzed script does. Each is one such byte, and then a command.
const (
	stepAdmin = iota
	stepIO
	stepCancel
	stepReset
	stepShutdown
	stepStall
	stepResume
	stepToggleNamespace
	steps
)

func scriptStep(step byte, command nvme.Command) []byte {
	return append([]byte{step}, command.Bytes()[:]...)
}

// FuzzCommands holds that whatever a host sends, and whenever it gives up,
// nothing panics and each command is completed exactly once.
func FuzzCommands(f *testing.F) {
	trim, ranges := deallocate(nvme.DSMRange{Blocks: 1}, nvme.DSMRange{LBA: 9, Blocks: 9})
	var none nvme.Command
	for _, command := range []nvme.Command{
		identifyCommand(nvme.CNSController, 0), identifyCommand(nvme.CNSNamespace, 1), identifyCommand(nvme.CNSActiveNamespaces, 0),
		nvme.GetLogPage(nvme.LogSMART, 0, 0, 512), nvme.GetLogPage(nvme.LogError, 0, 64, 64), nvme.GetLogPage(nvme.LogChangedNamespaces, 0, 0, 4096),
		setFeature(nvme.FeatureAsyncEventConfig, 0x1ff), setFeature(nvme.FeatureVolatileWriteCache, 0), setFeature(nvme.FeatureKeepAliveTimer, 1),
		getFeature(nvme.FeatureInterruptVector, 0, 1), getFeature(nvme.FeatureTemperatureThreshold, 1, 0),
	} {
		f.Add(slices.Concat(scriptStep(stepAdmin, nvme.Command{Opcode: nvme.AdminAsyncEvent}), scriptStep(stepAdmin, command),
			scriptStep(stepToggleNamespace, none), scriptStep(stepShutdown, none), scriptStep(stepReset, none)), ranges, command.CDW10%2 == 1)
	}
	for _, command := range []nvme.Command{
		blockCommand(nvme.OpRead, 1, 8), blockCommand(nvme.OpWrite, 1, 8), blockCommand(nvme.OpCompare, 1, 8),
		blockCommand(nvme.OpWriteZeroes, 1, 999), trim, flushAll,
		{Opcode: nvme.OpCopy, NSID: 1, CDW10: 100}, blockCommand(nvme.OpVerify, 1, 999), blockCommand(nvme.OpCRC32C, 1, 999),
		blockCommand(nvme.OpSHA256, 1, 999), blockCommand(nvme.OpBlockMap, 1, 999), {Opcode: nvme.OpLoadSHA256, NSID: 1},
	} {
		io := scriptStep(stepIO, command)
		f.Add(slices.Concat(io, scriptStep(stepStall, none), io, io, io, io, io, io,
			scriptStep(stepCancel, nvme.Command{CID: 2}), scriptStep(stepResume, none), scriptStep(stepToggleNamespace, none)), ranges, false)
	}
	f.Fuzz(runScript)
}

func runScript(t *testing.T, script, data []byte, fabrics bool) {
	var config nvmf.ControllerConfig
	if fabrics {
		config.Fabrics = &nvmf.FabricsConfig{Expired: func() {}}
	}
	g := newRig(t, 2, config)
	g.change(1, func(info *bdev.Info) { info.WriteZeroes, info.WriteCache = false, true })
	var started []*exchange
	attached := true
	for chunk := range slices.Chunk(script[:min(len(script), 64*(1+nvme.CommandBytes))], 1+nvme.CommandBytes) {
		var command nvme.Command
		copy(command.Bytes()[:], chunk[1:])
		x := newExchange(command, append(slices.Clone(data), make([]byte, 4096)...))
		switch chunk[0] % steps {
		case stepAdmin:
			started = append(started, x)
			g.controller.Admin(&x.Request)
		case stepIO:
			started = append(started, x)
			g.ioQueue().Execute(&x.Request)
		case stepCancel:
			if int(command.CID) < len(started) {
				started[command.CID].Cancel()
			}
		case stepReset:
			g.controller.Reset()
		case stepShutdown:
			g.controller.Shutdown(func(nvme.Status) {})
		case stepStall:
			g.devices[0].Stall()
		case stepResume:
			g.devices[0].Resume()
			g.poller.Turn()
		case stepToggleNamespace:
			if attached = !attached; attached {
				g.add(1)
			} else {
				g.remove(1)
			}
		}
	}
	g.devices[0].Resume()
	g.settle()
	g.controller.Close()
	for i, x := range started {
		if x.completions != 1 {
			t.Errorf("command %d (%+v) was completed %d times", i, x.Command, x.completions)
		}
	}
}
