package qmp

import "context"

// UnsharedMemory returns the ids of the memory backends without share=on. If such a backend is a file, QEMU
// passes that like any other, but the guest's writes never reach it. A server cannot tell from the messages.
func (m *Monitor) UnsharedMemory(ctx context.Context) (ids []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, m.timeout)
	defer cancel()
	var backends []struct {
		ID    string
		Share bool
	}
	err = m.with(ctx, func(s *session) error { return s.execute("query-memdev", object{}, &backends) })
	for _, backend := range backends {
		if !backend.Share {
			ids = append(ids, backend.ID)
		}
	}
	if notRunning(err) {
		return nil, nil
	}
	return ids, err
}
