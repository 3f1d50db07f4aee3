// Package feed reads and writes the lines of an answer of the change feed.
package feed

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

var (
	errCut       = errors.New("the answer was cut")
	errMalformed = errors.New("the answer has a malformed line")
)

// Header is the first line of an answer. It describes the version that the answer leads to.
type Header struct {
	Version    uint64  `json:"version"`
	Records    int     `json:"records"`
	Full       bool    `json:"full"`
	Cursor     string  `json:"cursor"`
	AgeSeconds float64 `json:"age_seconds"`
}

// Line is a line that sets or deletes one key.
type Line struct {
	Key string
	// Value is the exact text of the record. It is nil for a delete.
	Value []byte
	// Text is the whole line, with its line feed.
	Text []byte
}

// Reader reads one answer.
type Reader struct {
	Header Header
	input  *bufio.Reader
}

// NewReader reads the first line of an answer.
func NewReader(input io.Reader) (*Reader, error) {
	r := &Reader{input: bufio.NewReader(input)}
	text, err := r.readLine()
	if err != nil {
		return nil, err
	}
	if json.Unmarshal(text, &r.Header) != nil || r.Header.Cursor == "" {
		return nil, errors.New("the first line of the answer does not describe a version")
	}
	return r, nil
}

// Each calls visit for each key line, which visit may keep. It returns nil only if the answer
// was whole.
func (r *Reader) Each(visit func(Line)) error {
	for count := 0; ; count++ {
		text, err := r.readLine()
		if err != nil {
			return err
		}
		if !bytes.HasPrefix(text, []byte(keyLabel)) {
			return r.checkEnd(text, count)
		}
		line, ok := parseLine(text)
		if !ok {
			return errMalformed
		}
		visit(line)
	}
}

func (r *Reader) readLine() ([]byte, error) {
	text, err := r.input.ReadBytes('\n')
	return text, describeReadError(err)
}

func (r *Reader) checkEnd(text []byte, count int) error {
	var last struct{ End *int }
	if json.Unmarshal(text, &last) != nil || last.End == nil {
		return errMalformed
	}
	if *last.End != count {
		return fmt.Errorf("the answer has %d key lines, but its last line counts %d", count, *last.End)
	}
	// Reading to the end verifies gzip's checksum, and lets the connection be used again.
	switch _, err := r.input.ReadByte(); err {
	case io.EOF:
		return nil
	case nil:
		return errors.New("the answer continues after its last line")
	default:
		return describeReadError(err)
	}
}

func describeReadError(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errCut
	}
	return err
}

// A key line is exactly keyLabel, the key, valueLabel, the value and lineEnd.
const (
	keyLabel   = `{"key":`
	valueLabel = `,"value":`
	lineEnd    = "}\n"
)

func parseLine(text []byte) (line Line, ok bool) {
	key, rest, ok := cutString(text[len(keyLabel):])
	if !ok || !bytes.HasPrefix(rest, []byte(valueLabel)) || !bytes.HasSuffix(rest, []byte(lineEnd)) {
		return Line{}, false
	}
	end := len(rest) - len(lineEnd)
	value := rest[len(valueLabel):end:end]
	if string(value) == "null" {
		return Line{Key: key, Text: text}, true
	}
	return Line{Key: key, Value: value, Text: text}, json.Valid(value)
}

// cutString decodes the JSON string at the start of text, and also returns what follows it.
func cutString(text []byte) (decoded string, rest []byte, ok bool) {
	if len(text) == 0 || text[0] != '"' {
		return "", nil, false
	}
	hasEscapes := false
	for i := 1; i < len(text); i++ {
		switch {
		case text[i] == '\\':
			hasEscapes = true
			i++
		case text[i] == '"' && hasEscapes:
			var unescaped string
			err := json.Unmarshal(text[:i+1], &unescaped)
			return unescaped, text[i+1:], err == nil
		case text[i] == '"':
			return string(text[1:i]), text[i+1:], true
		}
	}
	return "", nil, false
}

// Writer writes one answer. After an error it writes nothing more, and Finish returns the error.
type Writer struct {
	output *bufio.Writer
	count  int
	err    error
}

// NewWriter writes the first line of an answer.
func NewWriter(output io.Writer, header Header) *Writer {
	w := &Writer{output: bufio.NewWriterSize(output, 64<<10)}
	w.err = json.NewEncoder(w.output).Encode(header)
	return w
}

// Write writes a key line.
func (w *Writer) Write(line Line) {
	if w.err == nil {
		_, w.err = w.output.Write(line.Text)
		w.count++
	}
}

// Finish writes the last line.
func (w *Writer) Finish() error {
	if w.err != nil {
		return w.err
	}
	fmt.Fprintf(w.output, "{\"end\":%d}\n", w.count)
	return w.output.Flush()
}
