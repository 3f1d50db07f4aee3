package cache

import (
	"time"

	"snapsync/internal/feed"
)

// A Recording collects an answer's lines while it is not yet known whether its version will be
// accepted. It must end with either Commit or Discard.
type Recording interface {
	Write(feed.Line)
	Commit()
	Discard()
}

// Nowhere is a Recording that keeps nothing.
var Nowhere Recording = nowhere{}

// Record starts to record the answer that has the given header.
func (c *File) Record(header feed.Header) Recording {
	if c == nil {
		return Nowhere
	}
	if !header.Full {
		return &deltaRecording{c, delta{header, time.Now(), map[string]feed.Line{}}}
	}
	draft, err := newDraft(c.path, header)
	return &fullRecording{c, header, draft, err}
}

type nowhere struct{}

func (nowhere) Write(feed.Line) {}
func (nowhere) Commit()         {}
func (nowhere) Discard()        {}

// A deltaRecording keeps its lines in memory, until the file is next rewritten.
type deltaRecording struct {
	cache *File
	delta delta
}

func (r *deltaRecording) Write(line feed.Line) { r.delta.lines[line.Key] = line }
func (r *deltaRecording) Commit()              { r.cache.enqueue(&r.delta) }
func (r *deltaRecording) Discard()             {}

// A fullRecording copies its lines to a draft, unless err says why there is none.
type fullRecording struct {
	cache  *File
	header feed.Header
	draft  *draft
	err    error
}

func (r *fullRecording) Write(line feed.Line) {
	if r.err == nil {
		r.draft.Write(line)
	}
}

func (r *fullRecording) Commit() {
	r.cache.startOver(func() error {
		if r.err != nil {
			return r.err
		}
		return r.cache.install(r.draft, r.header.Cursor)
	})
}

func (r *fullRecording) Discard() {
	if r.err == nil {
		r.draft.discard()
	}
}
