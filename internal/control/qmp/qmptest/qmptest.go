// Package qmptest plays QEMU's monitor, for tests of hot-plug.
package qmptest

import (
	"encoding/json"
	"net"
	"sync"
	"testing"
)

type object = map[string]any

// QEMU serves one client at a time, as the real one does.
type QEMU struct {
	Address string

	mu         sync.Mutex
	devices    map[string]object
	unplugging map[string]bool
	refusal    string
	hold       bool
	memory     []object
}

// Start listens on loopback until the test ends.
func Start(t testing.TB) *QEMU {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	q := &QEMU{Address: listener.Addr().String(), devices: map[string]object{}, unplugging: map[string]bool{}}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			q.serve(conn)
		}
	}()
	return q
}

// Device returns the arguments that a device was added with, or nil.
func (q *QEMU) Device(id string) map[string]any {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.devices[id]
}

// RefusePlugs has device_add fail with reason, unless that is empty.
func (q *QEMU) RefusePlugs(reason string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.refusal = reason
}

// AddMemory adds a memory backend.
func (q *QEMU) AddMemory(id string, shared bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.memory = append(q.memory, object{"id": id, "share": shared})
}

// HoldUnplugs plays a guest that does not give devices up.
func (q *QEMU) HoldUnplugs(hold bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.hold = hold
}

func (q *QEMU) serve(conn net.Conn) {
	defer conn.Close()
	in, out := json.NewDecoder(conn), json.NewEncoder(conn)
	for reply := (object{"QMP": object{}}); out.Encode(reply) == nil; {
		var request struct {
			Execute   string
			Arguments object
		}
		if in.Decode(&request) != nil || out.Encode(object{"event": "RTC_CHANGE"}) != nil {
			return
		}
		reply = q.execute(request.Execute, request.Arguments)
	}
}

func (q *QEMU) execute(command string, arguments object) object {
	q.mu.Lock()
	defer q.mu.Unlock()
	refuse := func(reason string) object { return object{"error": object{"class": "GenericError", "desc": reason}} }
	id, _ := arguments["id"].(string)
	switch {
	case command == "query-memdev":
		return object{"return": append([]object{}, q.memory...)}
	case command == "qom-list":
		children := []object{}
		for id := range q.devices {
			if q.unplugging[id] && !q.hold {
				delete(q.devices, id)
				delete(q.unplugging, id)
				continue
			}
			children = append(children, object{"name": id})
		}
		return object{"return": children}
	case command == "device_add" && q.refusal != "":
		return refuse(q.refusal)
	case command == "device_add" && q.devices[id] != nil:
		return refuse("Duplicate device ID")
	case command == "device_add":
		q.devices[id] = arguments
	case command == "device_del" && q.unplugging[id]:
		return refuse("Device " + id + " is already in the process of unplug")
	case command == "device_del":
		q.unplugging[id] = true
	}
	return object{"return": object{}}
}
