package snapsync

import (
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// silenceMargin is how much longer than the request's wait a connection may be silent.
	silenceMargin = 5 * time.Second
	leaveTimeout  = time.Second
	maxErrorBytes = 64 << 10
)

// A requester makes the HTTP requests of one follower.
type requester struct {
	// The transport is used without an http.Client, so no redirect is followed.
	transport *http.Transport
	dataset   string
	token     string
	name      string
	instance  string
}

func newTransport(roots *x509.CertPool) *http.Transport {
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		// Setting a dialer turns HTTP/2 off. HTTP/2 would keep using a silent connection after a
		// request on it was cancelled.
		DialContext:     new(net.Dialer).DialContext,
		TLSClientConfig: &tls.Config{RootCAs: roots},
		IdleConnTimeout: maxWait,
	}
}

// A question holds the parameters of a request for changes. Empty ones are left out.
type question struct {
	since    string
	wait     time.Duration
	rejected string
	reason   string
}

func (q question) values() url.Values {
	values := url.Values{}
	if q.since != "" {
		values.Set("since", q.since)
	}
	if q.wait > 0 {
		values.Set("wait", fmt.Sprintf("%dms", q.wait.Milliseconds()))
	}
	if q.rejected != "" {
		values.Set("rejected", q.rejected)
		values.Set("reason", q.reason)
	}
	return values
}

// A response is a node's answer to a question, with any status. It must be closed.
type response struct {
	status int
	// body is decompressed.
	body     io.Reader
	received time.Time
	close    func()

	// These come from the Snapsync headers, and are zero if the header is missing.
	version uint64
	cursor  string
	stale   string
	// confirmed is when the source was last seen to have the records of cursor.
	confirmed time.Time
}

// ask requests changes from a node.
func (r *requester) ask(ctx context.Context, nodeURL string, q question) (*response, error) {
	ctx, cancel := context.WithCancel(ctx)
	watchdog := &watchdog{limit: q.wait + silenceMargin, cancel: cancel}
	var raw *http.Response
	err := watchdog.watch(func() (err error) {
		raw, err = r.send(ctx, http.MethodGet, nodeURL, "changes", q.values())
		return err
	})
	if err != nil {
		cancel()
		return nil, err
	}

	answer := &response{
		status:   raw.StatusCode,
		body:     watchedReader{raw.Body, watchdog},
		received: time.Now(),
		close:    func() { raw.Body.Close(); cancel() },
	}
	answer.readHeaders(raw.Header)
	// We decompress here, and not in the transport, so that the watchdog sees every byte arrive.
	if raw.Header.Get("Content-Encoding") == "gzip" && raw.StatusCode != http.StatusNoContent {
		if answer.body, err = gzip.NewReader(answer.body); err != nil {
			answer.close()
			return nil, fmt.Errorf("cannot decompress the answer: %w", err)
		}
	}
	return answer, nil
}

func (r *response) readHeaders(header http.Header) {
	r.cursor = header.Get("Snapsync-Cursor")
	r.stale = header.Get("Snapsync-Stale")
	if version, err := strconv.ParseUint(header.Get("Snapsync-Version"), 10, 64); err == nil {
		r.version = version
	}
	if age, err := strconv.ParseFloat(header.Get("Snapsync-Age"), 64); err == nil {
		r.confirmed = r.received.Add(-seconds(age))
	}
}

func seconds(count float64) time.Duration {
	return time.Duration(count * float64(time.Second))
}

// close tells the nodes that know the client that it is leaving, and closes all connections.
func (r *requester) close(nodes []*node) {
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	var leaving sync.WaitGroup
	for _, n := range nodes {
		if r.name == "" || !n.reached {
			continue
		}
		leaving.Add(1)
		go func(nodeURL string) {
			defer leaving.Done()
			// A node that misses this notices by itself that the client is gone.
			if raw, err := r.send(ctx, http.MethodDelete, nodeURL, "clients", url.Values{}); err == nil {
				raw.Body.Close()
			}
		}(n.url)
	}
	leaving.Wait()
	r.transport.CloseIdleConnections()
}

func (r *requester) send(ctx context.Context, method, nodeURL, route string, query url.Values) (*http.Response, error) {
	if r.name != "" {
		query.Set("client", r.name)
		query.Set("instance", r.instance)
	}
	target := fmt.Sprintf("%s/v1/datasets/%s/%s?%s", nodeURL, r.dataset, route, query.Encode())
	request, err := http.NewRequestWithContext(ctx, method, target, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept-Encoding", "gzip")
	if r.token != "" {
		request.Header.Set("Authorization", "Bearer "+r.token)
	}
	return r.transport.RoundTrip(request)
}

// A statusError is an answer with a status other than 200 and 204.
type statusError struct {
	status  int
	Code    string
	Message string
}

func (r *requester) readError(answer *response) *statusError {
	var body struct{ Error statusError }
	if json.NewDecoder(io.LimitReader(answer.body, maxErrorBytes)).Decode(&body) != nil || body.Error.Code == "" {
		// The answer is not from a node, but perhaps from a proxy.
		return &statusError{status: answer.status}
	}
	body.Error.status = answer.status
	if r.token != "" {
		body.Error.Message = strings.ReplaceAll(body.Error.Message, r.token, "[token]")
	}
	return &body.Error
}

func (e *statusError) Error() string {
	if e.Code == "" {
		return fmt.Sprintf("status %d %s", e.status, http.StatusText(e.status))
	}
	return fmt.Sprintf("status %d %s: %s", e.status, e.Code, e.Message)
}

// isRefusal reports whether asking again is unlikely to help.
func (e *statusError) isRefusal() bool {
	switch e.status {
	case http.StatusBadRequest, http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound:
		return true
	}
	return false
}
