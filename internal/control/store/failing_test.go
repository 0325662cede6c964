package store

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func openEmpty(t *testing.T) (s *Store, dir string) {
	dir = t.TempDir()
	s, _, err := Open(dir, Keys{})
	if err != nil {
		t.Fatal(err)
	}
	return s, dir
}

func TestCommitThatHangsDoesNotHoldUpAStop(t *testing.T) {
	s, _ := openEmpty(t)
	stuck, err := s.db.Begin(true)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = errors.Join(stuck.Rollback(), s.db.Close()) }()
	go s.Abandon()
	if err := s.Commit(DeleteDevice("pf0vf0")); !errors.Is(err, errAbandoned) {
		t.Errorf("the commit gave %v", err)
	}
	if err := s.Close(); err != nil {
		t.Error(err)
	}
}

// A read error in a mapped file is the same signal as a read past its end.
func TestReadErrorInACommitIsNoCrash(t *testing.T) {
	s, dir := openEmpty(t)
	defer s.Close()
	if err := os.Truncate(filepath.Join(dir, FileName), 0); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if err := s.Commit(DeleteDevice("pf0vf0")); !errors.Is(err, ErrDamaged) {
			t.Errorf("the commit gave %v", err)
		}
	}
}
