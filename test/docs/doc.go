// Package docs checks the manual.
package docs
