package host

import (
	"context"
	"fmt"
)

func dialWindow(_ context.Context, path string, _ Options) (link, error) {
	return nil, fmt.Errorf("%s is not a vfio-user socket", path)
}
