package main

import (
	"bytes"
	"context"
	"errors"
	"regexp"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"snapsync"
)

var (
	groupPattern = regexp.MustCompile("group ([a-z]+)")
	byGroup      = snapsync.NewIndex("by_group", groupOf)
)

// conformance holds the state of the commands of the conformance suite.
type conformance struct {
	client  *snapsync.Client
	dataset *snapsync.Dataset[any]
	held    *snapsync.Snapshot[any]
	tables  map[string]*snapsync.Table[any]
	decoded atomic.Int64

	mu      sync.Mutex
	changes []object
}

func (s *conformance) open(c command) (err error) {
	s.client, err = snapsync.NewClient(snapsync.Config{
		Nodes:    c.Nodes,
		Name:     c.Name,
		Token:    c.Token,
		CA:       c.CA,
		CacheDir: c.CacheDir,
		Wait:     seconds(c.WaitSeconds),
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), seconds(c.TimeoutSeconds))
	defer cancel()
	options := snapsync.Options[any]{Decode: s.decode, Validate: validate, Indexes: []snapsync.AnyIndex[any]{byGroup}}
	if c.Tables {
		options = s.declareTables()
	}
	if s.dataset, err = snapsync.Open(ctx, s.client, c.Dataset, options); err != nil {
		return err
	}
	s.dataset.OnChange(func(snapsync.Change[any]) { panic("this listener always fails") })
	s.dataset.OnChange(s.recordChange)
	return nil
}

func (s *conformance) declareTables() snapsync.Options[any] {
	cities := snapsync.NewTable("cities", snapsync.Options[any]{Decode: s.decode, Indexes: []snapsync.AnyIndex[any]{byGroup}})
	provinces := snapsync.NewTable("provinces", snapsync.Options[any]{Decode: func(text []byte) (any, error) {
		return s.decode(bytes.ToUpper(text))
	}})
	s.tables = map[string]*snapsync.Table[any]{"cities": cities, "provinces": provinces}
	return snapsync.Options[any]{
		Tables:   []snapsync.AnyTable[any]{cities, provinces},
		Validate: func(snapshot *snapsync.Snapshot[any]) error { return validate(cities.At(snapshot)) },
	}
}

func seconds(count float64) time.Duration {
	return time.Duration(count * float64(time.Second))
}

func (s *conformance) decode(text []byte) (any, error) {
	s.decoded.Add(1)
	if bytes.Contains(text, []byte("undecodable")) {
		return "", errors.New("cannot decode this")
	}
	return string(text), nil
}

func validate(snapshot *snapsync.Snapshot[any]) error {
	if _, ok := snapshot.Get("forbidden"); ok {
		return errors.New("has a forbidden key")
	}
	if byGroup.Find(snapshot, "closed").Len() > 0 {
		return errors.New("has a closed group")
	}
	return nil
}

func groupOf(record any) (string, bool) {
	text := record.(string)
	if strings.Contains(text, "unindexable") {
		panic("cannot index this")
	}
	if match := groupPattern.FindStringSubmatch(text); match != nil {
		return match[1], true
	}
	return "", false
}

func (s *conformance) snapshot(held bool) *snapsync.Snapshot[any] {
	if held {
		return s.held
	}
	return s.dataset.Snapshot()
}

func find(snapshot *snapsync.Snapshot[any], group string) object {
	return object{"records": toMap(byGroup.Find(snapshot, group))}
}

func (s *conformance) table(c command) object {
	view := s.tables[c.Table].At(s.snapshot(c.Held))
	if c.Group != "" {
		return find(view, c.Group)
	}
	return describe(view)
}

func (s *conformance) recordChange(change snapsync.Change[any]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.changes = append(s.changes, object{
		"old":  change.Old.Version(),
		"new":  change.New.Version(),
		"keys": append([]string{}, change.Keys...),
	})
}

func (s *conformance) state() object {
	state := describe(s.dataset.Snapshot())
	state["age_seconds"] = s.dataset.Age().Seconds()
	state["decoded"] = s.decoded.Load()
	state["error"] = nil
	if err := s.dataset.Err(); err != nil {
		state["error"] = err.Error()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	state["changes"] = append([]object{}, s.changes...)
	return state
}

func toMap(source *snapsync.Records[any]) object {
	records := object{}
	source.Range(func(key string, _ any) bool {
		records[key], _ = source.Get(key)
		return true
	})
	return records
}

func describe(snapshot *snapsync.Snapshot[any]) object {
	return object{
		"version": snapshot.Version(),
		"deleted": snapshot.Deleted(),
		"size":    snapshot.Len(),
		"records": toMap(&snapshot.Records),
	}
}

func (s *conformance) get(key string) object {
	if text, ok := s.dataset.Get(key); ok {
		return object{"value": text}
	}
	return object{"value": nil}
}

func (s *conformance) close() object {
	if s.client != nil {
		s.client.Close()
	}
	deadline := time.Now().Add(2 * time.Second)
	for len(otherGoroutines()) > 0 && time.Now().Before(deadline) {
		time.Sleep(10 * time.Millisecond)
	}
	return object{"leftovers": otherGoroutines()}
}

// otherGoroutines returns the stack of each goroutine but the caller's, which Go lists first.
// An open HTTP connection shows here too, because it has goroutines.
func otherGoroutines() []string {
	const asInAPanic = 2
	var stacks strings.Builder
	pprof.Lookup("goroutine").WriteTo(&stacks, asInAPanic)
	return strings.Split(strings.TrimSpace(stacks.String()), "\n\n")[1:]
}
