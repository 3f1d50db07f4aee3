package snapsync

import (
	"context"
	"fmt"
	"strings"
	"testing"
)

func TestATableHasItsOwnTypeAndAnUndeclaredOneIsAnError(t *testing.T) {
	answers := make(chan string, 1)
	answers <- `{"version":1,"records":3,"full":true,"cursor":"c1"}
{"key":"plans:a:b","value":{"seats":10}}
{"key":"plans","value":{"seats":"many"}}
{"key":"others:a","value":{"seats":1e999}}
{"end":3}
`
	plans := NewTable("plans", Options[plan]{})
	options := Options[any]{Tables: []AnyTable[any]{plans}}
	shop, err := Open(context.Background(), scriptedClient(t, answers), "shop", options)
	if err != nil {
		t.Fatal(err)
	}
	view := plans.At(shop.Snapshot())
	if found, _ := view.Get("a:b"); found.Seats != 10 || view.Len() != 1 {
		t.Errorf("got %v among %d records", found, view.Len())
	}

	defer func() {
		if got := fmt.Sprint(recover()); !strings.Contains(got, `not opened with the table "others"`) {
			t.Errorf("got %v", got)
		}
	}()
	NewTable("others", Options[plan]{}).At(shop.Snapshot())
}

func TestOptionsThatDoNotFitTablesAreRefused(t *testing.T) {
	plans := NewTable("plans", Options[plan]{})
	for want, options := range map[string]Options[any]{
		`"a:b" must`:    {Tables: []AnyTable[any]{NewTable("a:b", Options[plan]{})}},
		`"plans" must`:  {Tables: []AnyTable[any]{plans, plans}},
		"on each table": {Tables: []AnyTable[any]{plans}, Decode: unmarshal[any]},
	} {
		_, err := Open(context.Background(), scriptedClient(t, nil), "shop", options)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
