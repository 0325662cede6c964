package list_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/npid-project/npid/internal/list"
)

type item struct{ node list.Node[item] }

func TestListAgreesWithASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	items := make([]item, 8)
	var lists [2]list.List[item]
	var models [2][]*item
	for step := range 5000 {
		which, it := random.IntN(2), &items[random.IntN(len(items))]
		l, model := &lists[which], models[which]
		switch at := slices.Index(model, it); {
		case !it.node.Linked():
			l.Push(&it.node, it)
			model = append(model, it)
		case random.IntN(3) == 0:
			var want *item
			if len(model) > 0 {
				want, model = model[0], model[1:]
			}
			if l.Pop() != want {
				t.Fatalf("step %d: Pop did not return the oldest", step)
			}
		case l.Remove(&it.node) != (at >= 0):
			t.Fatalf("step %d: Remove is wrong about an item at %d", step, at)
		case at >= 0:
			model = slices.Delete(model, at, at+1)
		}
		models[which] = model
		var got []*item
		for it := l.Front(); it != nil; it = it.node.Next() {
			got = append(got, it)
		}
		if !slices.Equal(got, model) || l.Len() != len(model) {
			t.Fatalf("step %d: list has %v and length %d, want %v", step, got, l.Len(), model)
		}
	}
}

func TestSecondPushPanics(t *testing.T) {
	var l list.List[item]
	var it item
	l.Push(&it.node, &it)
	defer func() {
		if recover() == nil {
			t.Error("no panic")
		}
	}()
	l.Push(&it.node, &it)
}
