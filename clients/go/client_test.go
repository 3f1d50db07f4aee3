package snapsync

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

type plan struct{ Seats int64 }

// scriptedClient returns a client whose only node answers each request with the next of answers.
func scriptedClient(t *testing.T, answers <-chan string) *Client {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case answer := <-answers:
			io.WriteString(w, answer)
		case <-r.Context().Done():
		}
	}))
	t.Cleanup(server.Close)
	client, err := NewClient(Config{Nodes: []string{server.URL}, ErrorLog: log.New(io.Discard, "", 0)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

func teamWith(version int, seats string) string {
	return fmt.Sprintf(`{"version":%d,"records":1,"full":true,"cursor":"c%[1]d"}
{"key":"team","value":{"seats":%s}}
{"end":1}
`, version, seats)
}

func openPlans(t *testing.T, options Options[plan]) (*Client, *Dataset[plan], chan<- string) {
	answers := make(chan string, 10)
	answers <- teamWith(1, "10")
	client := scriptedClient(t, answers)
	plans, err := Open(context.Background(), client, "plans", options)
	if err != nil {
		t.Fatal(err)
	}
	return client, plans, answers
}

func nextVersion(t *testing.T, versions <-chan uint64) uint64 {
	t.Helper()
	select {
	case version := <-versions:
		return version
	case <-time.After(20 * time.Second):
		t.Fatal("no listener was called")
		return 0
	}
}

func TestAListenerCanCloseTheClient(t *testing.T) {
	client, plans, answers := openPlans(t, Options[plan]{})
	versions := make(chan uint64, 1)
	plans.OnChange(func(change Change[plan]) {
		client.Close()
		versions <- change.New.Version()
	})
	answers <- teamWith(2, "20")
	nextVersion(t, versions)

	if team, _ := plans.Get("team"); team.Seats != 20 || !errors.Is(plans.Err(), ErrClosed) {
		t.Errorf("got %v and the error %v", team, plans.Err())
	}
	if _, err := Open(context.Background(), client, "plans", Options[plan]{}); !errors.Is(err, ErrClosed) {
		t.Errorf("Open after Close returned %v", err)
	}
}

func TestARemovedListenerIsNotCalled(t *testing.T) {
	_, plans, answers := openPlans(t, Options[plan]{})
	versions := make(chan uint64, 1)
	remove := plans.OnChange(func(Change[plan]) { t.Error("the removed listener was called") })
	plans.OnChange(func(change Change[plan]) { versions <- change.New.Version() })
	remove()
	answers <- teamWith(2, "20")
	nextVersion(t, versions)
}

func TestAPanicOrANumberThatDoesNotFitRejectsOnlyThatVersion(t *testing.T) {
	_, plans, answers := openPlans(t, Options[plan]{Validate: func(s *Snapshot[plan]) error {
		if s.Version() == 2 {
			panic(nil)
		}
		return nil
	}})
	versions := make(chan uint64, 3)
	plans.OnChange(func(change Change[plan]) { versions <- change.New.Version() })
	answers <- teamWith(2, "20")
	answers <- teamWith(3, "12345678901234567890123")
	answers <- teamWith(4, "40")
	if version := nextVersion(t, versions); version != 4 {
		t.Errorf("version %d was served", version)
	}
}

func TestCloseEndsAnOpenThatIsWaiting(t *testing.T) {
	answers := make(chan string)
	client := scriptedClient(t, answers)
	go func() {
		answers <- "cut"
		client.Close()
	}()
	if _, err := Open(context.Background(), client, "plans", Options[plan]{}); !errors.Is(err, ErrClosed) {
		t.Errorf("got %v", err)
	}
}

func TestOpenReportsTheErrorOfItsContext(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
	defer cancel()
	_, err := Open(ctx, scriptedClient(t, nil), "plans", Options[plan]{})
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestAPasswordInAURLIsRefusedAndNotShown(t *testing.T) {
	_, err := NewClient(Config{Nodes: []string{"http://user:secret@127.0.0.1"}})
	if err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("got %v", err)
	}
}

func TestAWaitWithoutAUnitIsRefused(t *testing.T) {
	_, err := NewClient(Config{Nodes: []string{"http://127.0.0.1:8080"}, Wait: 25})
	if err == nil || !strings.Contains(err.Error(), "25ns") {
		t.Fatalf("got %v", err)
	}
}
