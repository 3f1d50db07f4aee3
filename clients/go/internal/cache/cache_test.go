package cache

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"snapsync/internal/feed"
)

// failingLog fails the test if anything is logged.
type failingLog struct{ t *testing.T }

func (l failingLog) Write(text []byte) (int, error) {
	l.t.Errorf("logged: %s", text)
	return len(text), nil
}

func open(t *testing.T, dir string) *File {
	return New(filepath.Join(dir, "plans.ndjson"), log.New(failingLog{t}, "", 0))
}

// record starts an answer. A key with a leading minus sign is a delete.
func record(c *File, version uint64, full bool, keys ...string) Recording {
	recording := c.Record(feed.Header{Version: version, Full: full, Cursor: fmt.Sprint(version)})
	for _, key := range keys {
		line := feed.Line{Key: strings.TrimPrefix(key, "-")}
		if line.Key == key {
			line.Value = []byte(fmt.Sprint(version))
			line.Text = []byte(fmt.Sprintf("{\"key\":%q,\"value\":%d}\n", key, version))
		}
		recording.Write(line)
	}
	return recording
}

func assertStored(t *testing.T, dir string, want map[string]string) {
	t.Helper()
	got := map[string]string{}
	c := open(t, dir)
	defer c.Close()
	c.Load(func(answer *feed.Reader, _ time.Time) error {
		return answer.Each(func(line feed.Line) { got[line.Key] = string(line.Value) })
	})
	if !reflect.DeepEqual(got, want) {
		t.Errorf("the file has %v, want %v", got, want)
	}
	if entries, _ := os.ReadDir(dir); len(entries) != 1 {
		t.Errorf("the folder has %d files, want 1", len(entries))
	}
}

func TestOnlyCommittedAnswersReachTheFile(t *testing.T) {
	dir := t.TempDir()
	c := open(t, dir)
	record(c, 1, true, "a", "b", "c").Commit()
	record(c, 2, false, "a", "d").Commit()
	record(c, 3, true, "x").Discard()
	record(c, 4, false, "y").Discard()
	record(c, 5, false, "-b", "d").Commit()
	c.Close()
	assertStored(t, dir, map[string]string{"a": "2", "c": "1", "d": "5"})
}

func TestADeltaIsNotMergedIntoTheFileOfAnotherProcess(t *testing.T) {
	dir := t.TempDir()
	ours := open(t, dir)
	theirs := open(t, dir)
	record(ours, 2, true, "a").Commit()
	record(theirs, 1, true, "old").Commit()
	theirs.Close()
	record(ours, 3, false, "b").Commit()
	ours.Close()
	assertStored(t, dir, map[string]string{"a": "2", "b": "3"})
}

func TestADeltaAfterARemovalStartsFromNothing(t *testing.T) {
	dir := t.TempDir()
	c := open(t, dir)
	record(c, 1, true, "a").Commit()
	record(c, 2, false, "b").Commit()
	c.Remove()
	record(c, 4, false, "c").Commit()
	c.Close()
	assertStored(t, dir, map[string]string{"c": "4"})
}

func TestOnlyOldDraftsOfOtherProcessesAreRemoved(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "plans.ndjson")
	for _, age := range []time.Duration{0, 2 * abandonedAfter} {
		d, err := newDraft(path, feed.Header{})
		if err != nil {
			t.Fatal(err)
		}
		d.file.Close()
		os.Chtimes(d.file.Name(), time.Now(), time.Now().Add(-age))
		open(t, dir).Close()
		if _, err := os.Stat(d.file.Name()); (err == nil) != (age == 0) {
			t.Errorf("a draft of age %v: %v", age, err)
		}
	}
}
