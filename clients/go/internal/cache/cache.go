// Package cache keeps a dataset's last accepted version in a file, as one full answer.
//
// A client holds decoded records and not their text, so it cannot write the file from memory.
// Instead, a full answer is copied to the file while it arrives, and deltas are merged into the
// previous file in the background.
package cache

import (
	"errors"
	"io/fs"
	"log"
	"os"
	"sync"
	"time"

	"snapsync/internal/feed"
)

// File is the cache file of one dataset. Its methods must not be called concurrently. They log
// their errors, because a client works without a cache. A nil *File keeps nothing.
type File struct {
	path string
	log  *log.Logger

	// writing is held during each change on disk, and guards the next two fields.
	writing sync.Mutex
	// base is the file that we last read or wrote, or nil if the dataset was deleted. It stays
	// open because another process may put a different version at the path.
	base       *os.File
	baseCursor string

	// mu guards the remaining fields. It is never held during I/O, and is locked after writing.
	mu          sync.Mutex
	takesDeltas bool        // Whether base and pending add up to the version that is served.
	pending     *delta      // The changes that base lacks, if any.
	timer       *time.Timer // Set from when a rewrite is scheduled until it has ended.
	nextRewrite time.Time
}

// New returns the cache file at path, which need not exist.
func New(path string, log *log.Logger) *File {
	removeAbandonedDrafts(path)
	return &File{path: path, log: log}
}

// Load passes the stored answer to accept, with the time when it was written.
// It does nothing if there is no file.
func (c *File) Load(accept func(answer *feed.Reader, written time.Time) error) {
	if c == nil {
		return
	}
	if err := c.load(accept); err != nil && !errors.Is(err, fs.ErrNotExist) {
		c.log.Printf("snapsync: ignoring the cache file %s: %v", c.path, err)
	}
}

func (c *File) load(accept func(*feed.Reader, time.Time) error) (err error) {
	file, err := os.Open(c.path)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			file.Close()
		}
	}()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	answer, err := feed.NewReader(file)
	if err != nil {
		return err
	}
	if err := accept(answer, info.ModTime()); err != nil {
		return err
	}
	c.setBase(file, answer.Header.Cursor)
	c.takesDeltas = true
	return nil
}

// Remove deletes the file. Later deltas apply to an empty dataset.
func (c *File) Remove() {
	if c == nil {
		return
	}
	c.startOver(func() error {
		if err := os.Remove(c.path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}

// Close writes the pending changes, and releases the file.
func (c *File) Close() {
	if c == nil {
		return
	}
	c.flush()
	c.startOver(func() error { return nil })
}

// startOver forgets the base and the pending changes, and then calls replace to change the file.
func (c *File) startOver(replace func() error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.setBase(nil, "")
	err := replace()
	if err != nil {
		c.log.Printf("snapsync: cannot update the cache file %s until the next full answer: %v", c.path, err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.takesDeltas = err == nil
	c.pending = nil
	c.stopTimer()
}

func (c *File) setBase(file *os.File, cursor string) {
	if c.base != nil {
		c.base.Close()
	}
	c.base = file
	c.baseCursor = cursor
}

// install makes a draft the cache file, or else discards it.
func (c *File) install(d *draft, cursor string) error {
	if err := d.rename(c.path); err != nil {
		d.discard()
		return err
	}
	c.setBase(d.file, cursor)
	return nil
}
