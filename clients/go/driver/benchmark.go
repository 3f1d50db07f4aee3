package main

import (
	"context"
	"log"
	"math/rand"
	"runtime"
	"sort"
	"strings"
	"time"

	"snapsync"
)

// A product has some of the fields of the benchmark's records.
type product struct {
	Title  string `json:"title"`
	Price  int64  `json:"price"`
	Stock  int32  `json:"stock"`
	OnSale bool   `json:"on_sale"`
}

// benchmark holds the state of the commands of the benchmark.
type benchmark struct {
	dataset *snapsync.Dataset[product]
}

func (b *benchmark) follow(c command) error {
	client, err := snapsync.NewClient(snapsync.Config{Nodes: c.Nodes})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 300*time.Second)
	defer cancel()
	if b.dataset, err = snapsync.Open(ctx, client, c.Dataset, snapsync.Options[product]{}); err != nil {
		return err
	}
	b.dataset.OnChange(func(change snapsync.Change[product]) {
		printLine(object{"changed": change.New.Version()})
	})
	return nil
}

func (b *benchmark) timeReads(reads int) object {
	plain := make(map[string]product, b.dataset.Len())
	b.dataset.Snapshot().Range(func(key string, value product) bool {
		plain[key] = value
		return true
	})
	keys := randomKeys(plain, reads)

	clientNanos, clientSum := timePerKey(keys, func() (sum int64) {
		for _, key := range keys {
			value, _ := b.dataset.Get(key)
			sum += value.Price
		}
		return sum
	})
	mapNanos, mapSum := timePerKey(keys, func() (sum int64) {
		for _, key := range keys {
			sum += plain[key].Price
		}
		return sum
	})
	if clientSum != mapSum {
		log.Print("the dataset changed while its reads were timed")
	}
	return object{"client_ns": clientNanos, "map_ns": mapNanos}
}

// randomKeys returns copies of keys, so that no lookup can compare them by their address.
func randomKeys(records map[string]product, count int) []string {
	all := make([]string, 0, len(records))
	for key := range records {
		all = append(all, key)
	}
	sort.Strings(all)
	random := rand.New(rand.NewSource(1))
	keys := make([]string, count)
	for i := range keys {
		keys[i] = strings.Clone(all[random.Intn(len(all))])
	}
	return keys
}

// timePerKey runs readAll once to warm up, and once more to time it.
func timePerKey(keys []string, readAll func() int64) (nanos float64, sum int64) {
	runtime.GC()
	readAll()
	started := time.Now()
	sum = readAll()
	return float64(time.Since(started)) / float64(len(keys)), sum
}
