package cache

import (
	"errors"
	"io"
	"math"
	"time"

	"snapsync/internal/feed"
)

// After a rewrite, the next one waits for minPause, or for pauseFactor times its duration.
const (
	minPause    = time.Second
	pauseFactor = 10
)

// A delta is the changes that lead to the version in header.
type delta struct {
	header   feed.Header
	received time.Time
	lines    map[string]feed.Line
}

// followedBy returns the changes of d and then of later. Either may be nil.
func (d *delta) followedBy(later *delta) *delta {
	if d == nil {
		return later
	}
	if later != nil {
		d.header = later.header
		d.received = later.received
		for key, line := range later.lines {
			d.lines[key] = line
		}
	}
	return d
}

// enqueue adds an accepted delta to the pending changes.
func (c *File) enqueue(changes *delta) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.takesDeltas {
		c.pending = c.pending.followedBy(changes)
		c.startTimer()
	}
}

// startTimer schedules a flush, unless one is scheduled or running. It requires mu.
func (c *File) startTimer() {
	if c.timer == nil {
		c.timer = time.AfterFunc(time.Until(c.nextRewrite), c.flush)
	}
}

// stopTimer requires mu.
func (c *File) stopTimer() {
	if c.timer != nil {
		c.timer.Stop()
		c.timer = nil
	}
}

// flush writes the pending changes. If that fails, they are tried again with the next delta.
func (c *File) flush() {
	c.writing.Lock()
	defer c.writing.Unlock()

	c.mu.Lock()
	changes := c.pending
	c.pending = nil
	c.mu.Unlock()
	if changes == nil {
		return
	}

	started := time.Now()
	err := c.rewrite(changes)
	if err != nil {
		c.log.Printf("snapsync: cannot update the cache file %s: %v", c.path, err)
	}
	pause := pauseFactor * time.Since(started)
	if pause < minPause {
		pause = minPause
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.nextRewrite = time.Now().Add(pause)
	c.stopTimer()
	if c.pending != nil {
		c.startTimer()
	}
	if err != nil {
		c.pending = changes.followedBy(c.pending)
	}
}

// rewrite replaces the file with the sum of the base and changes.
func (c *File) rewrite(changes *delta) error {
	header := changes.header
	header.AgeSeconds += time.Since(changes.received).Seconds()
	draft, err := newDraft(c.path, header)
	if err != nil {
		return err
	}
	if err := c.copyUnchanged(draft, changes); err != nil {
		draft.discard()
		return err
	}
	for _, line := range changes.lines {
		if line.Value != nil {
			draft.Write(line)
		}
	}
	return c.install(draft, header.Cursor)
}

func (c *File) copyUnchanged(to *draft, changes *delta) error {
	if c.base == nil {
		return nil
	}
	base, err := feed.NewReader(io.NewSectionReader(c.base, 0, math.MaxInt64))
	if err != nil {
		return err
	}
	if base.Header.Cursor != c.baseCursor {
		return errors.New("another program has overwritten it in place")
	}
	return base.Each(func(line feed.Line) {
		if _, changed := changes.lines[line.Key]; !changed {
			to.Write(line)
		}
	})
}
