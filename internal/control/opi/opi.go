// Package opi serves the OPI storage API, as a face on the model.
//
// OPI's resources arrive one at a time, and the model holds only whole devices and volumes. So each resource is a
// stored object, and a plan works out from all of them what the model should hold. Three kinds of object own something
// in the model: a controller its device, a namespace its volume, and a virtio-blk drive both. The model keeps the
// owner's name as the origin, and this package changes nothing that has another origin or none.
//
// A change first stores a mark on its object, then changes the model, and then stores the result. After a failure or
// a crash the mark is still there, and the change is undone, or finished if it was removing a drive. Neither attaches
// a volume, so one that an operator has detached does not come back unasked.
package opi

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"
	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/api"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/model"
	"github.com/npid-project/npid/internal/control/store"
)

// Service is the OPI objects of one model. It ends with the model.
type Service struct {
	model  *model.Model
	store  *store.Store
	config *config.Config
	log    *zap.Logger

	plan atomic.Pointer[plan] // includes the changes under way; replaced under mu

	mu       sync.Mutex
	locked   map[string]bool // top-level names that a change is using
	unlocked chan struct{}   // closed and replaced when a change ends
	retrying map[string]bool // marked objects that have a goroutine
}

// Open reads the stored objects, and starts to settle any change that was cut short. It waits for no target.
func Open(m *model.Model, parts model.Parts, stored []store.Object) *Service {
	s := &Service{
		model: m, store: parts.Store, config: parts.Config, log: parts.Log,
		locked: map[string]bool{}, unlocked: make(chan struct{}), retrying: map[string]bool{},
	}
	all := objects{}
	for _, record := range stored {
		o, err := s.decode(record)
		if err != nil { // Hosts have been adopted by now, and must keep their disks.
			s.log.Error("a stored OPI object cannot be read", zap.String("name", record.Name), zap.Error(err))
			continue
		}
		all[o.name] = o
	}
	s.plan.Store(newPlan(all))
	m.GuardPlaintext(s.refusePlaintext)
	for name := range all {
		s.settleLater(name)
	}
	return s
}

// Register adds the five services to a server.
func (s *Service) Register(server grpc.ServiceRegistrar) {
	server = api.WithCodes(server, nil)
	pb.RegisterFrontendNvmeServiceServer(server, nvmeService{Service: s})
	pb.RegisterFrontendVirtioBlkServiceServer(server, virtioService{Service: s})
	pb.RegisterNvmeRemoteControllerServiceServer(server, remoteService{Service: s})
	pb.RegisterMiddleendEncryptionServiceServer(server, encryptionService{Service: s})
	pb.RegisterMiddleendQosVolumeServiceServer(server, qosService{Service: s})
}

// refusePlaintext keeps the other APIs, too, from showing a host what lies under an encrypted volume.
func (s *Service) refusePlaintext(id uuid.UUID) error {
	if cipher := s.plan.Load().ciphers[id.String()]; cipher != nil {
		return model.Errorf(model.FailedPrecondition, "volume %s lies under OPI's %s, so it cannot be attached without a key", id, cipher.name)
	}
	return nil
}

// untilClosing returns a context that ends when the model closes.
func (s *Service) untilClosing() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		select {
		case <-s.model.Closing():
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

func unimplemented(field, format string, arguments ...any) error {
	return status.Error(codes.Unimplemented, field+": "+fmt.Sprintf(format, arguments...))
}
