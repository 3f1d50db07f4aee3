package snapsync

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"snapsync/internal/cache"
	"snapsync/internal/feed"
)

// read returns the version that a node's answer offers, or nil if there is nothing new.
func (f *follower[T]) read(q question, answer *response) (*update[T], error) {
	switch answer.status {
	case http.StatusOK:
		return f.readChanges(q, answer)
	case http.StatusNoContent:
		return nil, f.readNoChange(q, answer)
	}
	err := f.requester.readError(answer)
	if err.Code == "bad_request" && q.since != "" {
		return nil, errCursorRefused
	}
	if err.Code != "deleted" || answer.cursor == "" || f.snapshot == nil {
		return nil, err
	}
	return f.readDeleted(q, answer)
}

func (f *follower[T]) readChanges(q question, answer *response) (*update[T], error) {
	lines, err := feed.NewReader(answer.body)
	if err != nil {
		return nil, err
	}
	header := lines.Header
	if !header.Full && q.since == "" {
		return nil, errors.New("the node sent a delta when all records were asked for")
	}
	if err := f.checkIsNew(q, header.Version, header.Cursor); err != nil {
		return nil, err
	}
	recording := f.cache.Record(header)
	change, err := f.options.build(f.snapshot, lines, recording)
	if err != nil {
		recording.Discard()
		return nil, err
	}
	return &update[T]{change, answer.received.Add(-seconds(header.AgeSeconds)), recording.Commit}, nil
}

func (f *follower[T]) readNoChange(q question, answer *response) error {
	if q.since == "" && q.rejected == "" {
		return errors.New("the node sent nothing when all records were asked for")
	}
	if f.snapshot != nil && f.snapshot.cursor == answer.cursor && !answer.confirmed.IsZero() {
		f.confirmed = answer.confirmed
	}
	return nil
}

func (f *follower[T]) readDeleted(q question, answer *response) (*update[T], error) {
	if err := f.checkIsNew(q, answer.version, answer.cursor); err != nil {
		return nil, err
	}
	change, err := f.options.buildDeleted(f.snapshot, answer.version, answer.cursor)
	if err != nil {
		return nil, err
	}
	confirmed := answer.confirmed
	if confirmed.IsZero() {
		confirmed = answer.received
	}
	return &update[T]{change, confirmed, f.cache.Remove}, nil
}

// checkIsNew keeps the follower from going backwards, and from taking one version in a busy loop.
func (f *follower[T]) checkIsNew(q question, version uint64, cursor string) error {
	if f.snapshot != nil && version < f.snapshot.version {
		return fmt.Errorf("the node is behind: it has version %d, and we have %d", version, f.snapshot.version)
	}
	if cursor == q.since || cursor == q.rejected {
		return fmt.Errorf("the node sent version %d again", version)
	}
	return nil
}

// takeCached switches to the version in the cache file.
func (f *follower[T]) takeCached(lines *feed.Reader, written time.Time) error {
	if !lines.Header.Full {
		return errors.New("it is not a full answer")
	}
	change, err := f.options.build(nil, lines, cache.Nowhere)
	if err != nil {
		return err
	}
	age := seconds(lines.Header.AgeSeconds)
	if sinceWritten := time.Since(written); sinceWritten > 0 {
		age += sinceWritten
	}
	f.snapshot = change.New
	f.confirmed = time.Now().Add(-age)
	f.failure = errNoAnswer
	f.publish()
	return nil
}
