package snapsync

import (
	"fmt"
	"math/rand"
	"reflect"
	"testing"
	"time"

	"snapsync/internal/feed"
)

func TestEveryVersionOfAnIndexEqualsAPlainModelAlsoAfterLaterChanges(t *testing.T) {
	const values = 50
	random := rand.New(rand.NewSource(1))
	bySeats := NewIndex("by_seats", func(p plan) (int64, bool) { return p.Seats, p.Seats != 1 })
	models := map[*Snapshot[plan]]map[string]plan{nil: {}}
	var snapshot *Snapshot[plan]
	for version := uint64(1); version < 20; version++ {
		model := map[string]plan{}
		for key, value := range models[snapshot] {
			model[key] = value
		}
		builder := newVersionBuilder(snapshot, snapshot == nil, Options[plan]{}.withDefaults().decodeRecord)
		for _, number := range random.Perm(3000)[:[]int{3, 100, 2000}[random.Intn(3)]] {
			line := feed.Line{Key: fmt.Sprint(number)}
			delete(model, line.Key)
			if snapshot == nil || random.Intn(3) > 0 {
				// Half of the records have the value 0.
				seats := random.Int63n(2) * random.Int63n(values)
				line.Value = []byte(fmt.Sprintf(`{"seats":%d}`, seats))
				model[line.Key] = plan{seats}
			}
			if err := builder.apply(line); err != nil {
				t.Fatal(err)
			}
		}
		change := builder.finish(version, "")
		if err := buildIndexes([]AnyIndex[plan]{bySeats}, change); err != nil {
			t.Fatal(err)
		}
		snapshot = change.New
		models[snapshot] = model
	}

	delete(models, nil)
	for snapshot, model := range models {
		for seats := int64(0); seats < values; seats++ {
			want := map[string]plan{}
			for key, value := range model {
				if value.Seats == seats && seats != 1 {
					want[key] = value
				}
			}
			got := map[string]plan{}
			group := bySeats.Find(snapshot, seats)
			group.Range(func(key string, value plan) bool { got[key] = value; return true })
			if group.Len() != len(want) || !reflect.DeepEqual(got, want) {
				t.Fatalf("version %d, %d seats: got %v, want %v", snapshot.Version(), seats, got, want)
			}
		}
	}
}

func TestAnIndexValueIsEncodedWithoutItsStringMethod(t *testing.T) {
	got := []string{encodeValue(time.March), encodeValue(uint8(7)), encodeValue(true), encodeValue("a")}
	if want := []string{"3", "7", "true", "a"}; !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}
