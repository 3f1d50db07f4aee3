package snapsync

import (
	"context"
	"fmt"
	"io"
	"time"
)

// A watchdog cancels a request whose connection has gone silent. A timeout for the whole request
// would not do, because a large answer may rightly take very long.
type watchdog struct {
	limit  time.Duration
	cancel context.CancelFunc
}

// watch runs one operation that waits for the network.
func (w *watchdog) watch(operation func() error) error {
	timer := time.AfterFunc(w.limit, w.cancel)
	err := operation()
	if fired := !timer.Stop(); fired && err != nil {
		return fmt.Errorf("the connection was silent for %v", w.limit)
	}
	return err
}

// A watchedReader puts each read under a watchdog.
type watchedReader struct {
	input    io.Reader
	watchdog *watchdog
}

func (r watchedReader) Read(buffer []byte) (count int, err error) {
	err = r.watchdog.watch(func() (err error) {
		count, err = r.input.Read(buffer)
		return err
	})
	return count, err
}
