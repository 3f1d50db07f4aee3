// The driver lets the conformance suite and the benchmark control the client. It reads one JSON
// command from each line of stdin, and answers with one JSON line on stdout.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
)

type command struct {
	Op             string
	Nodes          []string
	Name           string
	Token          string
	CA             string
	CacheDir       string  `json:"cache_dir"`
	WaitSeconds    float64 `json:"wait_seconds"`
	Dataset        string
	TimeoutSeconds float64 `json:"timeout_seconds"`
	Tables         bool
	Table          string
	Key            string
	Group          string
	Held           bool
	Reads          int
}

type object = map[string]any

var stdout sync.Mutex

func printLine(line object) {
	stdout.Lock()
	defer stdout.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(line); err != nil {
		log.Fatal(err)
	}
}

func main() {
	var suite conformance
	var bench benchmark
	commands := json.NewDecoder(os.Stdin)
	for {
		var c command
		if err := commands.Decode(&c); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		switch c.Op {
		case "open":
			printLine(result(suite.open(c)))
		case "state":
			printLine(suite.state())
		case "get":
			printLine(suite.get(c.Key))
		case "find":
			printLine(find(suite.snapshot(c.Held), c.Group))
		case "table":
			printLine(suite.table(c))
		case "hold":
			suite.held = suite.dataset.Snapshot()
			printLine(result(nil))
		case "held":
			printLine(describe(suite.held))
		case "close":
			printLine(suite.close())
		case "follow":
			printLine(result(bench.follow(c)))
		case "time_reads":
			printLine(bench.timeReads(c.Reads))
		default:
			printLine(result(fmt.Errorf("unknown op %q", c.Op)))
		}
	}
}

func result(err error) object {
	if err != nil {
		return object{"error": err.Error()}
	}
	return object{"ok": true}
}
