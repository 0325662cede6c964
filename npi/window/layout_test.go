package window

import (
	"testing"

	"github.com/npid-project/npid/internal/windowfile"
	"github.com/npid-project/npid/npi/internal/npitest"
)

func TestSavedLayout(t *testing.T) { npitest.PinLayout[linkState](t, "link", windowfile.Version) }
