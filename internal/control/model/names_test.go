package model

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// npictl spells a choice as its enumeration does, and the configuration as the table's value does.
func checkNames[E interface {
	comparable
	protoreflect.Enum
	fmt.Stringer
}, V any](t *testing.T, table map[E]V) {
	var unspecified E
	if values := unspecified.Descriptor().Values().Len(); len(table) != values-1 {
		t.Errorf("%T has %d values, and its table %d", unspecified, values-1, len(table))
	}
	prefix := strings.TrimSuffix(unspecified.String(), "UNSPECIFIED")
	for enum, value := range table {
		if word := strings.ReplaceAll(strings.ToLower(strings.TrimPrefix(enum.String(), prefix)), "_", "-"); word != fmt.Sprint(value) {
			t.Errorf("%v is %q in the configuration", enum, fmt.Sprint(value))
		}
	}
}

func TestChoicesHaveOneNameEverywhere(t *testing.T) {
	checkNames(t, layouts)
	checkNames(t, policies)
	checkNames(t, storageNames)
	checkNames(t, transportNames)
	checkNames(t, doorbellNames)
}
