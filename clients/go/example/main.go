// This example prints the name of the plan "team". Its argument is the URL of a node.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"snapsync"
)

// Plan is a record of the dataset "plans".
type Plan struct {
	Name string `json:"name"`
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: example NODE_URL")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(nodeURL string) error {
	client, err := snapsync.NewClient(snapsync.Config{Nodes: []string{nodeURL}})
	if err != nil {
		return err
	}
	defer client.Close()

	plans, err := snapsync.Open(context.Background(), client, "plans", snapsync.Options[Plan]{})
	if err != nil {
		return err
	}
	team, ok := plans.Get("team")
	if !ok {
		return errors.New(`there is no plan "team"`)
	}
	fmt.Println(team.Name)
	return nil
}
