package keyservice

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// From KMIP 1.2, "Tags" and "Enumerations".
const (
	tagAttribute        = 0x420008
	tagAttributeName    = 0x42000a
	tagAttributeValue   = 0x42000b
	tagBatchCount       = 0x42000d
	tagBatchItem        = 0x42000f
	tagKeyBlock         = 0x420040
	tagKeyMaterial      = 0x420043
	tagKeyValue         = 0x420045
	tagKeyWrappingData  = 0x420046
	tagNameType         = 0x420054
	tagNameValue        = 0x420055
	tagOperation        = 0x42005c
	tagProtocolVersion  = 0x420069
	tagVersionMajor     = 0x42006a
	tagVersionMinor     = 0x42006b
	tagRequestHeader    = 0x420077
	tagRequestMessage   = 0x420078
	tagRequestPayload   = 0x420079
	tagResponseMessage  = 0x42007b
	tagResponsePayload  = 0x42007c
	tagResultReason     = 0x42007e
	tagResultStatus     = 0x42007f
	tagSecretData       = 0x420085
	tagSymmetricKey     = 0x42008f
	tagUniqueIdentifier = 0x420094

	operationLocate = 0x08
	operationGet    = 0x0a
	nameIsText      = 1

	statusSuccess          = 0
	reasonNotFound         = 0x01
	reasonNotAuthenticated = 0x03
	reasonPermissionDenied = 0x0c
)

// idPrefix starts a path that is an object's unique identifier. Any other path is its name.
const idPrefix = "id/"

var errNotKMIP = fmt.Errorf("%w: its reply is not a KMIP response of at most %d bytes", ErrUnreachable, maxReplyBytes)

func (s *Service) fetchKMIP(ctx context.Context, security *tls.Config, r ref) ([]byte, error) {
	conn, err := (&tls.Dialer{Config: security}).DialContext(ctx, "tcp", s.Address)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	id, isID := strings.CutPrefix(r.path, idPrefix)
	if !isID {
		if id, err = locate(conn, r.path); err != nil {
			return nil, err
		}
	}
	object, err := call(conn, operationGet, item(tagUniqueIdentifier, typeText, []byte(id)))
	if err != nil {
		return nil, err
	}
	defer clear(object)
	return keyMaterial(object)
}

func locate(conn io.ReadWriter, name string) (id string, err error) {
	found, err := call(conn, operationLocate, structure(tagAttribute,
		item(tagAttributeName, typeText, []byte("Name")),
		structure(tagAttributeValue, item(tagNameValue, typeText, []byte(name)), number(tagNameType, typeEnumeration, nameIsText))))
	ids := found.all(tagUniqueIdentifier, typeText)
	switch {
	case err != nil:
		return "", err
	case len(ids) == 0:
		return "", ErrNotFound
	case len(ids) > 1:
		return "", fmt.Errorf("%w: %d objects have this name; refer to one as %sIDENTIFIER", ErrNotFound, len(ids), idPrefix)
	}
	return string(ids[0]), nil
}

func keyMaterial(object items) ([]byte, error) {
	for _, kind := range []uint32{tagSymmetricKey, tagSecretData} {
		block := object.in(kind, tagKeyBlock)
		if material := block.in(tagKeyValue).first(tagKeyMaterial, typeBytes); len(material) > 0 && block.in(tagKeyWrappingData) == nil {
			return slices.Clone(material), nil
		}
	}
	return nil, fmt.Errorf("%w: the object is not a symmetric key or secret data, raw and unwrapped", ErrNotFound)
}

// call runs one operation, and returns the response's payload.
func call(conn io.ReadWriter, operation uint32, payload []byte) (items, error) {
	version := structure(tagProtocolVersion, number(tagVersionMajor, typeInteger, 1), number(tagVersionMinor, typeInteger, 2))
	_, writeErr := conn.Write(structure(tagRequestMessage,
		structure(tagRequestHeader, version, number(tagBatchCount, typeInteger, 1)),
		structure(tagBatchItem, number(tagOperation, typeEnumeration, operation), structure(tagRequestPayload, payload))))
	var header [itemHeaderBytes]byte
	_, readErr := io.ReadFull(conn, header[:])
	if err := errors.Join(writeErr, readErr); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	length := binary.BigEndian.Uint32(header[4:])
	if binary.BigEndian.Uint32(header[:]) != tagResponseMessage<<8|typeStructure || length > maxReplyBytes {
		return nil, errNotKMIP
	}
	response := make(items, length)
	if _, err := io.ReadFull(conn, response); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	result := response.in(tagBatchItem)
	status, ok := result.enumeration(tagResultStatus)
	switch reason, _ := result.enumeration(tagResultReason); {
	case !ok:
		return nil, errNotKMIP
	case status == statusSuccess:
		return result.in(tagResponsePayload), nil
	case reason == reasonNotFound:
		return nil, ErrNotFound
	case reason == reasonNotAuthenticated || reason == reasonPermissionDenied:
		return nil, fmt.Errorf("%w this key to the certificate in cert_file", ErrRefused)
	default:
		return nil, fmt.Errorf("%w the request: KMIP result reason %#x", ErrRefused, reason)
	}
}
