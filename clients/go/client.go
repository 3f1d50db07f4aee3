// Package snapsync keeps local copies of snapsync datasets, so that a read is a lookup in the
// program's own memory.
//
// Create a [Client] with the addresses of your nodes, and call [Open] for each dataset.
// The resulting [Dataset] follows the nodes' change feed until the client is closed.
package snapsync

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"
)

const (
	defaultWait  = 25 * time.Second
	maxWait      = 60 * time.Second
	maxNameBytes = 128
)

// ErrClosed is returned by [Open] and [Dataset.Err] after [Client.Close].
var ErrClosed = errors.New("snapsync: the client is closed")

// Config configures a [Client]. Only Nodes is required.
type Config struct {
	// Nodes are the nodes' http or https URLs, which may have a path prefix.
	Nodes []string
	// Name makes "snapsync status" show the client, and "snapsync publish --wait" wait for it.
	// It has at most 128 bytes.
	Name string
	// Token is sent to the nodes as a bearer token.
	Token string
	// CA is the path of a PEM file with the only certificates to trust for https nodes.
	// If it is empty, the system's certificates are trusted.
	CA string
	// CacheDir is a folder that keeps each dataset's last version, so that the program can start
	// while all nodes are down. Processes may share it.
	CacheDir string
	// Wait is how long a node may hold a request while nothing changes. It should be less than
	// the timeout of any proxy on the way. Zero means 25 s, and the limit is 60 s.
	Wait time.Duration
	// ErrorLog receives rejected versions, panics of listeners, errors of the cache, and the
	// first of a series of failed requests. Nil means the log package's standard logger.
	ErrorLog *log.Logger
}

// Client owns the background work of the datasets that are opened with it.
// It is safe for concurrent use.
type Client struct {
	config Config
	// roots has the certificates of Config.CA. It is nil if the system's are trusted.
	roots *x509.CertPool
	// ctx ends when the client is closed.
	ctx    context.Context
	cancel context.CancelFunc

	mu        sync.Mutex
	followers map[stopper]struct{}
}

// A stopper is a follower of any record type.
type stopper interface{ stop() }

// NewClient checks config and returns a client. Its only I/O is to read the CA file.
func NewClient(config Config) (*Client, error) {
	if err := config.check(); err != nil {
		return nil, fmt.Errorf("snapsync: %w", err)
	}
	roots, err := config.readCA()
	if err != nil {
		return nil, fmt.Errorf("snapsync: %w", err)
	}
	config.Nodes = append([]string(nil), config.Nodes...)
	if config.Wait == 0 {
		config.Wait = defaultWait
	}
	if config.ErrorLog == nil {
		config.ErrorLog = log.Default()
	}
	ctx, cancel := context.WithCancel(context.Background())
	return &Client{config: config, roots: roots, ctx: ctx, cancel: cancel, followers: map[stopper]struct{}{}}, nil
}

// Close ends all requests, brings the cache files up to date, and spends at most one second on
// telling the nodes that the client is leaving. Datasets go on serving their last version.
//
// Close may be called more than once, and from a listener. It does not wait for a listener that
// is running. It does wait for Decode and Validate, so these must not call it.
func (c *Client) Close() {
	c.cancel()
	var stopping sync.WaitGroup
	c.mu.Lock()
	for f := range c.followers {
		stopping.Add(1)
		go func(f stopper) {
			defer stopping.Done()
			f.stop()
		}(f)
	}
	c.mu.Unlock()
	stopping.Wait()
}

// add makes Close stop f.
func (c *Client) add(f stopper) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return ErrClosed
	}
	c.followers[f] = struct{}{}
	return nil
}

func (c *Client) remove(f stopper) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.followers, f)
}

func (c Config) check() error {
	switch {
	case len(c.Nodes) == 0:
		return errors.New("Config.Nodes needs at least one node URL")
	case len(c.Name) > maxNameBytes:
		return fmt.Errorf("Config.Name has %d bytes, but a name may have at most %d", len(c.Name), maxNameBytes)
	case !isPlainText(c.Name):
		return errors.New("Config.Name must be a name in UTF-8, without control characters")
	case !isPlainText(c.Token):
		return errors.New("Config.Token must be a token in UTF-8, without control characters")
	case c.Wait != 0 && (c.Wait < time.Millisecond || c.Wait > maxWait):
		return fmt.Errorf("Config.Wait is %v, but a wait must be from 1 ms to 60 s", c.Wait)
	}
	for i, node := range c.Nodes {
		// The message leaves the URL out, because it may have a password.
		if !isNodeURL(node) {
			return fmt.Errorf("Config.Nodes[%d] must be a URL of the form http[s]://HOST[:PORT][/PATH]", i)
		}
	}
	return nil
}

// readCA returns the certificates of the CA file, or nil if none is set.
func (c Config) readCA() (*x509.CertPool, error) {
	if c.CA == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(c.CA)
	if err != nil {
		return nil, fmt.Errorf("cannot read the CA file: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("the CA file %s is not a PEM file of certificates", c.CA)
	}
	return roots, nil
}

func isPlainText(text string) bool {
	return utf8.ValidString(text) && strings.IndexFunc(text, unicode.IsControl) < 0
}

func isNodeURL(text string) bool {
	parsed, err := url.Parse(text)
	if err != nil || parsed.Hostname() == "" || parsed.User != nil || strings.ContainsAny(text, "?#") {
		return false
	}
	return parsed.Scheme == "http" || parsed.Scheme == "https"
}
