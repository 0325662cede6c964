// Package portfilter drops what arrives at a storage port, unless it is for npid or IP needs it.
//
// The filter is a TCX program. It admits a TCP segment that is for one of npid's listeners, or that comes from a target
// which npid has dialled and belongs to a connection that exists. So a target needs adding, and never removing.
//
// The links and the two tables are kept in the descriptor store. They stay in force while no daemon runs, and the next
// swaps its program in atomically.
package portfilter

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
)

// Names in the descriptor store. A table with another layout needs another name.
const (
	storePrefix   = "filter."
	targetsName   = storePrefix + "targets"
	listenersName = storePrefix + "listeners"
	linkPrefix    = storePrefix + "link."
)

// tableEntries is far more than a daemon has targets. Past it, the one that has been silent longest is forgotten.
const tableEntries = 16384

// key is an address in its IPv6 form, or zeroes for any, and then a port in network order.
type key [keyPort + 2]byte

func keyOf(address netip.Addr, port uint16) (k key) {
	if !address.Unmap().IsUnspecified() {
		*(*[16]byte)(k[:]) = address.As16()
	}
	binary.BigEndian.PutUint16(k[keyPort:], port)
	return k
}

// Filter is a daemon's filters. Any goroutine but a poller may call it. With no port filtered, its methods do nothing.
type Filter struct {
	store handover.Store

	mu                 sync.Mutex
	log                *zap.Logger
	inherited          map[string]int // by name in the store
	targets, listeners *ebpf.Map
	listening          map[key]int      // 0.0.0.0 and :: share a key
	ports              map[string]*port // by interface; nil for one that could not be filtered
}

type port struct {
	link  link.Link
	drops *ebpf.Map
}

// Inherit takes what a predecessor left in the store. Call Start next.
func Inherit(store handover.Store) *Filter {
	f := &Filter{store: store, inherited: map[string]int{}, listening: map[key]int{}}
	for _, name := range store.Names(storePrefix) {
		if fd, ok := store.Take(name); ok {
			f.inherited[name] = fd
		}
	}
	return f
}

// Start filters the interfaces, and no others. One that it cannot filter is logged and left open, since
// a predecessor's filter would keep new targets out. It may be called again, with other interfaces.
func (f *Filter) Start(interfaces []string, log *zap.Logger) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.log = log
	clear(f.listening)
	earlier := f.ports
	f.ports = map[string]*port{}
	for _, name := range interfaces {
		p, err := earlier[name], error(nil)
		if delete(earlier, name); p == nil {
			p, err = f.attach(name)
		}
		if errors.Is(err, unix.EPERM) {
			err = errors.New("not permitted: it needs CAP_BPF, CAP_NET_ADMIN and the bpf system call")
		}
		if f.ports[name] = p; err != nil {
			log.Error("cannot filter a storage port, which stays open", zap.String("interface", name), zap.Error(err))
		}
	}
	for name, p := range earlier {
		f.store.Remove(linkPrefix + name)
		p.close()
	}
	for name, fd := range f.inherited {
		if f.ports[strings.TrimPrefix(name, linkPrefix)] == nil {
			f.store.Remove(name)
		}
		_ = unix.Close(fd)
	}
	clear(f.inherited)
}

// adopt wraps a duplicate of an inherited descriptor, so that the original stays for Start to deal with.
func adopt[T any](f *Filter, name string, wrap func(fd int) (T, error)) (adopted T, ok bool) {
	fd, ok := f.inherited[name]
	if !ok {
		return adopted, false
	}
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		adopted, err = wrap(fd)
	}
	return adopted, err == nil
}

func (f *Filter) openTable(name string, kind ebpf.MapType) (table *ebpf.Map, err error) {
	table, inherited := adopt(f, name, ebpf.NewMapFromFD)
	if !inherited {
		spec := &ebpf.MapSpec{Name: "npid_" + name[len(storePrefix):], Type: kind, KeySize: uint32(len(key{})), ValueSize: 1, MaxEntries: tableEntries}
		if table, err = ebpf.NewMap(spec); err != nil {
			return nil, err
		}
	}
	if err := f.store.Put(name, table.FD()); err != nil {
		return nil, errors.Join(err, table.Close())
	}
	if fd, ok := f.inherited[name]; ok {
		delete(f.inherited, name)
		_ = unix.Close(fd)
	}
	return table, nil
}

func (f *Filter) load() (code *ebpf.Program, drops *ebpf.Map, err error) {
	if f.targets == nil {
		if f.targets, err = f.openTable(targetsName, ebpf.LRUHash); err != nil {
			return nil, nil, err
		}
	}
	if f.listeners == nil {
		if f.listeners, err = f.openTable(listenersName, ebpf.Hash); err != nil {
			return nil, nil, err
		}
	}
	if drops, err = ebpf.NewMap(&ebpf.MapSpec{Name: "npid_drops", Type: ebpf.PerCPUArray, KeySize: 4, ValueSize: 8, MaxEntries: 1}); err != nil {
		return nil, nil, err
	}
	spec := &ebpf.ProgramSpec{Name: "npid_filter", Type: ebpf.SchedCLS, License: "Apache-2.0", Instructions: program(f.targets, f.listeners, drops)}
	if code, err = ebpf.NewProgram(spec); err != nil {
		return nil, nil, errors.Join(err, drops.Close())
	}
	return code, drops, nil
}

func (f *Filter) attach(name string) (*port, error) {
	device, err := net.InterfaceByName(name)
	if err != nil {
		return nil, err
	}
	if len(device.HardwareAddr) != 6 {
		return nil, errors.New("it is not an Ethernet interface")
	}
	code, drops, err := f.load()
	if err != nil {
		return nil, err
	}
	defer code.Close()
	p := &port{drops: drops}
	if old, ok := adopt(f, linkPrefix+name, link.NewFromFD); ok {
		// The interface may have been made anew, which leaves the link attached to nothing.
		if info, err := old.Info(); err == nil && info.TCX() != nil && int(info.TCX().Ifindex) == device.Index && old.Update(code) == nil {
			p.link = old
			return p, nil
		}
		_ = old.Close()
	}
	if p.link, err = link.AttachTCX(link.TCXOptions{Interface: device.Index, Program: code, Attach: ebpf.AttachTCXIngress}); err != nil {
		return nil, errors.Join(err, drops.Close())
	}
	if err := f.store.Put(linkPrefix+name, p.link.(interface{ FD() int }).FD()); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *port) close() {
	if p != nil {
		_ = p.link.Close()
		_ = p.drops.Close()
	}
}

// AdmitTarget must be called before each connection to a target.
func (f *Filter) AdmitTarget(target netip.AddrPort) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.put(f.targets, keyOf(target.Addr(), target.Port()))
	f.put(f.targets, keyOf(target.Addr(), 0)) // for its fragments
}

// AdmitListener admits all TCP that is sent to an address, until WithdrawListener.
func (f *Filter) AdmitListener(address netip.AddrPort) {
	f.mu.Lock()
	defer f.mu.Unlock()
	k := keyOf(address.Addr(), address.Port())
	f.listening[k]++
	f.put(f.listeners, k)
}

// WithdrawListener undoes one AdmitListener.
func (f *Filter) WithdrawListener(address netip.AddrPort) {
	f.mu.Lock()
	defer f.mu.Unlock()
	k := keyOf(address.Addr(), address.Port())
	if f.listening[k]--; f.listening[k] == 0 {
		delete(f.listening, k)
		if f.listeners != nil {
			_ = f.listeners.Delete(k) // It is missing only if put has logged why.
		}
	}
}

// Prune shuts the predecessor's listeners that this daemon has not opened again. Call it once all are open.
func (f *Filter) Prune() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.listeners == nil {
		return
	}
	var keys []key
	var k key
	for entries := f.listeners.Iterate(); entries.Next(&k, new(uint8)); {
		keys = append(keys, k)
	}
	for _, k := range slices.DeleteFunc(keys, func(k key) bool { return f.listening[k] > 0 }) {
		_ = f.listeners.Delete(k) // It was there a moment ago, and no other process changes the table.
	}
}

func (f *Filter) put(table *ebpf.Map, k key) {
	if table == nil {
		return
	}
	if err := table.Update(k, uint8(1), ebpf.UpdateAny); err != nil {
		f.log.Error("cannot open the storage ports' filter to an address", zap.Error(err))
	}
}

// Status describes an interface that should be filtered.
type Status struct {
	Interface string
	Attached  bool
	Dropped   uint64 // packets, since Start
}

// Status lists the interfaces that Start was given.
func (f *Filter) Status() (all []Status) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for name, p := range f.ports {
		status := Status{Interface: name}
		var counts []uint64
		if p != nil && p.drops.Lookup(uint32(0), &counts) == nil {
			info, err := p.link.Info()
			status.Attached = err == nil && info.TCX().Ifindex != 0
		}
		for _, count := range counts {
			status.Dropped += count
		}
		all = append(all, status)
	}
	return all
}

// Close ends the filters, unless the descriptor store has them.
func (f *Filter) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, p := range f.ports {
		p.close()
	}
	for _, fd := range f.inherited {
		_ = unix.Close(fd)
	}
	// Closing a table that was never opened is harmless.
	_, _ = f.targets.Close(), f.listeners.Close()
	f.ports, f.inherited, f.targets, f.listeners = nil, nil, nil, nil
}
