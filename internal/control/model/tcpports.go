package model

import (
	"sync"

	"github.com/npid-project/npid/internal/portfilter"
	"github.com/npid-project/npid/nvmf/tcptarget"
)

// tcpTarget serves the devices that hosts reach over NVMe/TCP. Those with one address share its port.
type tcpTarget struct {
	server *tcptarget.Server

	mu     sync.Mutex
	ports  map[string]*tcptarget.Port // by address
	users  map[*tcptarget.Port]int
	filter *portfilter.Filter // optional
}

// AdmitListeners opens a filter to the devices' listeners, from now on.
func (m *Model) AdmitListeners(filter *portfilter.Filter) {
	t := m.target
	t.mu.Lock()
	defer t.mu.Unlock()
	t.filter = filter
	for port := range t.users {
		filter.AdmitListener(port.Addr())
	}
}

func (t *tcpTarget) close() { t.server.Close() }

// acquire opens or shares a port for each address, or for none.
func (t *tcpTarget) acquire(addresses []string) (ports []*tcptarget.Port, err error) {
	var undo rollback
	defer undo.run()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, address := range addresses {
		port := t.ports[address]
		if port == nil {
			if port, err = t.server.Listen(address); err != nil {
				return nil, err
			}
			t.ports[port.Addr().String()] = port
			if t.filter != nil {
				t.filter.AdmitListener(port.Addr())
			}
		}
		t.users[port]++
		undo.add(func() { t.release([]*tcptarget.Port{port}) })
		ports = append(ports, port)
	}
	undo.keep()
	return ports, nil
}

func (t *tcpTarget) release(ports []*tcptarget.Port) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, port := range ports {
		if t.users[port]--; t.users[port] == 0 {
			delete(t.users, port)
			delete(t.ports, port.Addr().String())
			port.Close()
			if t.filter != nil {
				t.filter.WithdrawListener(port.Addr())
			}
		}
	}
}
