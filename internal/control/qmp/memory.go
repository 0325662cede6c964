package qmp

import "context"

// CheckMemory looks for memory backends without share=on. If such a backend is a file, QEMU passes
// that like any other, but the guest's writes never reach it. A server cannot tell from the messages.
func (m *Monitor) CheckMemory(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	var backends []struct {
		ID    string
		Share bool
	}
	err := m.with(ctx, func(s *session) error { return s.execute("query-memdev", object{}, &backends) })
	if err != nil && !notRunning(err) {
		return err
	}
	var ids []string
	for _, backend := range backends {
		if !backend.Share {
			ids = append(ids, backend.ID)
		}
	}
	m.unshared.Store(ids)
	return nil
}

// UnsharedMemory returns the ids of the backends that the last check found.
func (m *Monitor) UnsharedMemory() []string {
	ids, _ := m.unshared.Load().([]string)
	return ids
}
