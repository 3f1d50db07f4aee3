package hashtrie

import (
	"math/rand"
	"reflect"
	"strconv"
	"testing"
)

func TestEveryVersionKeepsMatchingABuiltInMap(t *testing.T) {
	// The sizes give a single leaf, a leaf that splits, and two levels of branches.
	for _, keyCount := range []int{5, 1000, 30_000} {
		random := rand.New(rand.NewSource(int64(keyCount)))
		var versions []Map[int]
		var models []map[string]int
		model := map[string]int{}
		for i := 0; i < keyCount; i++ {
			model[strconv.Itoa(i)] = i
		}
		start := filled(keyCount)
		builder := start.Builder()

		for round := 0; round < 6; round++ {
			deleteShare := random.Float64()
			for i := random.Intn(keyCount); i >= 0; i-- {
				key := strconv.Itoa(random.Intn(keyCount))
				if random.Float64() >= deleteShare {
					model[key] = random.Int()
					builder.Set(key, model[key])
					continue
				}
				if _, had := model[key]; builder.Delete(key) != had {
					t.Fatalf("Delete(%q) did not return %v", key, had)
				}
				delete(model, key)
			}
			version := builder.Map()
			versions = append(versions, version)
			models = append(models, clone(model))
			if round%2 == 0 {
				builder = version.Builder()
			}
		}

		for i := range versions {
			assertMatches(t, &versions[i], models[i], keyCount)
		}
	}
}

func TestRangeStopsWhenAsked(t *testing.T) {
	m := filled(1000)
	visits := 0
	m.Range(func(string, int) bool {
		visits++
		return visits < 3
	})
	if visits != 3 {
		t.Errorf("got %d visits, want 3", visits)
	}
}

func TestOneChangeCopiesOnlyOnePath(t *testing.T) {
	m := filled(50_000)
	allocations := testing.AllocsPerRun(10, func() { m.Builder().Set("7", 0) })
	if allocations > 8 {
		t.Errorf("one change made %v allocations", allocations)
	}
}

func filled(size int) Map[int] {
	builder := new(Map[int]).Builder()
	for i := 0; i < size; i++ {
		builder.Set(strconv.Itoa(i), i)
	}
	return builder.Map()
}

func clone(model map[string]int) map[string]int {
	copied := map[string]int{}
	for key, value := range model {
		copied[key] = value
	}
	return copied
}

func assertMatches(t *testing.T, m *Map[int], model map[string]int, keyCount int) {
	t.Helper()
	listed := map[string]int{}
	m.Range(func(key string, value int) bool {
		listed[key] = value
		return true
	})
	if m.Len() != len(model) || !reflect.DeepEqual(listed, model) {
		t.Fatalf("the map has %d keys and lists %d, which differ from the model's %d", m.Len(), len(listed), len(model))
	}
	for i := 0; i < keyCount; i++ {
		key := strconv.Itoa(i)
		want, wantOK := model[key]
		if got, ok := m.Get(key); got != want || ok != wantOK {
			t.Fatalf("Get(%q) = %v, %v; want %v, %v", key, got, ok, want, wantOK)
		}
	}
}
