package cache

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"snapsync/internal/feed"
)

// abandonedAfter is how long a draft must be untouched before its process is taken to have died.
const abandonedAfter = time.Hour

// A draft is a full answer in a temporary file beside the cache file.
type draft struct {
	*feed.Writer
	file    *os.File
	started time.Time
}

// draftPrefix starts the name of each draft of the file at path. No dataset's name starts with
// a dot or has a tilde, so no other file matches.
func draftPrefix(path string) string {
	return "." + filepath.Base(path) + "~"
}

func newDraft(path string, header feed.Header) (*draft, error) {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, err
	}
	suffix := make([]byte, 8)
	if _, err := rand.Read(suffix); err != nil {
		return nil, err
	}
	// os.CreateTemp would make the file private, so that other users could not share the folder.
	name := fmt.Sprintf("%s%x.tmp", draftPrefix(path), suffix)
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, err
	}
	header.Full = true
	return &draft{Writer: feed.NewWriter(file, header), file: file, started: time.Now()}, nil
}

// rename finishes the draft and moves it to path. The file stays open.
func (d *draft) rename(path string) error {
	if err := d.Finish(); err != nil {
		return err
	}
	// Readers count the age in the first line from the file's modification time.
	if err := os.Chtimes(d.file.Name(), d.started, d.started); err != nil {
		return err
	}
	if err := d.file.Sync(); err != nil {
		return err
	}
	return os.Rename(d.file.Name(), path)
}

func (d *draft) discard() {
	d.file.Close()
	os.Remove(d.file.Name())
}

// removeAbandonedDrafts cleans up after processes that ended while they wrote the file at path.
func removeAbandonedDrafts(path string) {
	dir := filepath.Dir(path)
	entries, _ := os.ReadDir(dir) // A folder that cannot be read has nothing that we could remove.
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), draftPrefix(path)) {
			continue
		}
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > abandonedAfter {
			os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}
