package opi

import (
	"cmp"
	"context"
	"encoding/base64"
	"path"
	"slices"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/npid-project/npid/internal/control/model"
)

// The standard methods, which all kinds of resource share (aip.dev/131 to 135).

const usualPage, largestPage = 50, 250

type resource interface {
	proto.Message
	GetName() string
}

func create[R resource](ctx context.Context, s *Service, parent, collection, id string, given R) (none R, err error) {
	if parentCollection := parentCollections[collection]; parentCollection != "" {
		if err := checkName("parent", parent, parentCollection); err != nil {
			return none, err
		}
		parent += "/"
	}
	name := parent + collection + "/" + cmp.Or(id, uuid.NewString())
	if err := checkName("the resource's id", name, collection); err != nil {
		return none, err
	}
	err = s.put(ctx, name, func(old *object) (*object, error) {
		o, err := s.newObject(name, given, old)
		if err == nil && old != nil && (!proto.Equal(o.message, old.message) || o.KeyCheck != old.KeyCheck || o.HasPSK != old.HasPSK ||
			o.secrets.TLSKey != cmp.Or(old.secrets.TLSKey, o.secrets.TLSKey)) {
			err = model.Errorf(model.AlreadyExists, "%s exists, with other settings", name)
		}
		return o, err
	})
	if err != nil {
		return none, err
	}
	return get[R](s, collection, name)
}

type updateRequest interface {
	GetUpdateMask() *fieldmaskpb.FieldMask
	GetAllowMissing() bool
}

func update[R resource](ctx context.Context, s *Service, collection string, given R, request updateRequest) (none R, err error) {
	name := given.GetName()
	if err := checkName("name", name, collection); err != nil {
		return none, err
	}
	err = s.put(ctx, name, func(old *object) (*object, error) {
		switch {
		case old != nil:
			return s.updated(old, given, request.GetUpdateMask().GetPaths())
		case request.GetAllowMissing():
			return s.newObject(name, given, nil)
		}
		return nil, model.Errorf(model.NotFound, "there is no %s", name)
	})
	if err != nil {
		return none, err
	}
	return get[R](s, collection, name)
}

func (s *Service) newObject(name string, given proto.Message, old *object) (*object, error) {
	if !given.ProtoReflect().IsValid() {
		return nil, model.Errorf(model.Invalid, "the request has no %s", given.ProtoReflect().Descriptor().Name())
	}
	if err := refuseUnknownFields(given); err != nil {
		return nil, err
	}
	o := &object{name: name, message: proto.Clone(given)}
	m := o.message.ProtoReflect()
	m.Set(m.Descriptor().Fields().ByName("name"), protoreflect.ValueOfString(name))
	if status := m.Descriptor().Fields().ByName("status"); status != nil {
		m.Clear(status)
	}
	if old != nil {
		o.Pin = old.Pin
	}
	return o, kinds[collectionOf(name)].admit(s, o, old)
}

// put stores what build makes of the named object. It asks targets first, so that no other call waits for a slow one.
func (s *Service) put(ctx context.Context, name string, build func(old *object) (*object, error)) error {
	if err := s.settle(ctx, name); err != nil {
		return err
	}
	seen := s.plan.Load()
	draft, err := build(seen.live[name])
	if err != nil {
		return err
	}
	var pinned *pin
	pinOthers := func(*plan, objects) {}
	if refOf(draft) != "" && seen.live[name] == nil {
		pinned, err = s.lookUp(ctx, draft)
	} else if collectionOf(name) == paths {
		pinOthers, err = s.tryPath(ctx, seen, draft)
	}
	if err != nil {
		return err
	}
	return s.apply(ctx, name, func(p *plan, next objects) (err error) {
		switch old := p.all[name]; {
		case old != nil && len(old.Unsettled) > 0:
			return model.Errorf(model.Unavailable, "an earlier change of %s has not ended; try again", name)
		case rootOf(name) != name && p.live[rootOf(name)] == nil:
			return model.Errorf(model.NotFound, "there is no %s", rootOf(name))
		case old == nil && len(next) >= maxObjects:
			return model.Errorf(model.Exhausted, "there are %d OPI objects, which is the limit", maxObjects)
		}
		if next[name], err = build(p.all[name]); err == nil {
			next[name].Pin = cmp.Or(next[name].Pin, pinned)
			pinOthers(p, next)
		}
		return err
	})
}

type deleteRequest interface {
	GetName() string
	GetAllowMissing() bool
}

func (s *Service) remove(ctx context.Context, collection string, request deleteRequest) (*emptypb.Empty, error) {
	name := request.GetName()
	if err := checkName("name", name, collection); err != nil {
		return nil, err
	}
	existed := s.plan.Load().all[name] != nil // An earlier deletion may end while this one waits.
	return new(emptypb.Empty), s.apply(ctx, name, func(p *plan, next objects) error {
		switch {
		case p.all[name] != nil:
			delete(next, name)
			return s.checkRemovable(p, name)
		case existed, request.GetAllowMissing():
			return nil
		}
		return model.Errorf(model.NotFound, "there is no %s", name)
	})
}

func get[R resource](s *Service, collection, name string) (none R, err error) {
	o, err := s.plan.Load().all.find("name", name, collection)
	if err != nil {
		return none, err
	}
	return s.describe(o)[0].(R), nil
}

type listRequest interface {
	GetPageSize() int32
	GetPageToken() string
}

func list[R resource](s *Service, parent, collection string, request listRequest) (page []R, next string, err error) {
	all := s.plan.Load().all
	if parentCollection := parentCollections[collection]; parentCollection != "" {
		if _, err := all.find("parent", parent, parentCollection); err != nil {
			return nil, "", err
		}
	}
	for _, message := range s.describe(all.in(parent, collection)...) {
		page = append(page, message.(R))
	}
	return paginate(page, path.Join(parent, collection), request)
}

// paginate takes resources in order of name. A token is the last name given out, so it outlives any change.
func paginate[R resource](all []R, prefix string, request listRequest) (page []R, next string, err error) {
	size := min(int(cmp.Or(request.GetPageSize(), usualPage)), largestPage)
	if size < 0 {
		return nil, "", model.Invalidf("page_size", "is negative")
	}
	last, err := base64.RawURLEncoding.DecodeString(request.GetPageToken())
	if err != nil || len(last) > 0 && !strings.HasPrefix(string(last), prefix+"/") {
		return nil, "", model.Errorf(model.NotFound, "page_token: it is not from this list")
	}
	page = slices.DeleteFunc(all, func(r R) bool { return r.GetName() <= string(last) })
	if len(page) > size {
		page = page[:size]
		next = base64.RawURLEncoding.EncodeToString([]byte(page[size-1].GetName()))
	}
	return page, next, nil
}
