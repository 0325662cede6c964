package model

import (
	"testing"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/store"
)

// storeAlias stores a second volume on the namespace of an attached one, as the first release would have. Both get
// the NGUID that is the second's id.
func (r *rig) storeAlias(of uuid.UUID) (alias uuid.UUID) {
	v, err := r.findVolume(of)
	r.must(err)
	unlock, err := r.lock(r.ctx, of)
	r.must(err)
	defer unlock()
	alias = uuid.New()
	first := v.record
	first.Remote.NGUID = alias
	second := first
	second.Spec, second.NSID = proto.CloneOf(first.Spec), first.NSID+1
	second.Spec.Id = alias.String()
	second.Sealed = r.seal(second.Spec, store.Secrets{})
	r.must(r.commit(store.PutVolume(first), store.PutVolume(second)))
	r.publish(func() { v.record.Detaching = true }) // So it stores nothing more.
	return alias
}

func TestNamespaceIsNotAttachedAgainByItsOtherID(t *testing.T) {
	r := newRig(t)
	d, err := r.CreateDevice(r.ctx, r.pcie("", ""), nil)
	r.must(err)
	r.must(errorOf(r.Attach(r.ctx, d.Name, r.attachment(0, 0))))
	alias := r.storeAlias(r.id(0))
	r.restart()
	if _, volumes := r.Snapshot(); len(volumes) != 2 {
		t.Fatalf("the restart left %v", volumes)
	}

	r.must(r.Detach(r.ctx, r.id(0), ""))
	r.want(errorOf(r.Attach(r.ctx, d.Name, r.attachment(0, 0))), AlreadyExists, "another id of volume "+alias.String())
	r.must(r.Detach(r.ctx, alias, ""))
	r.must(errorOf(r.Attach(r.ctx, d.Name, r.attachment(0, 0))))
}
