// Package filter tests the storage port's filter between network namespaces. It needs root and fio, and the build tag "system".
package filter
