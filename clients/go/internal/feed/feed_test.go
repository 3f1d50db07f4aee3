package feed

import (
	"errors"
	"reflect"
	"strings"
	"testing"
)

const header = `{"version":7,"records":3,"full":false,"cursor":"c","age_seconds":1.5,"unknown":[]}` + "\n"

const whole = header + `{"key":"","value":{"n": 12345678901234567890123}}
{"key":"a\",\"value\":\\","value":{"a":{}}}
{"key":"😀","value":{"s":"` + "\u2028" + `"}}
{"key":"gone","value":null}
{"end":4}
`

func readAll(text string) (map[string]string, error) {
	values := map[string]string{}
	answer, err := NewReader(strings.NewReader(text))
	if err != nil {
		return values, err
	}
	return values, answer.Each(func(line Line) { values[line.Key] = string(line.Value) })
}

func TestKeysAreDecodedAndValuesKeepTheirExactText(t *testing.T) {
	want := map[string]string{
		"":             `{"n": 12345678901234567890123}`,
		`a","value":\`: `{"a":{}}`,
		"😀":            "{\"s\":\"\u2028\"}",
		"gone":         "",
	}
	if got, err := readAll(whole); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestAnAnswerCutAtAnyByteFailsAndYieldsOnlyWholeValues(t *testing.T) {
	want, _ := readAll(whole)
	for length := 0; length < len(whole); length++ {
		values, err := readAll(whole[:length])
		if !errors.Is(err, errCut) {
			t.Errorf("cut at %d: got the error %v", length, err)
		}
		for key, value := range values {
			if value != want[key] {
				t.Errorf("cut at %d: got the value %q", length, value)
			}
		}
	}
}

func TestDamagedAnswersFail(t *testing.T) {
	for name, text := range map[string]string{
		"no header":          "{\"end\":0}\n",
		"not JSON":           "<html>\n",
		"wrong count":        header + "{\"end\":1}\n",
		"text after the end": header + "{\"end\":0}\nmore",
		"unfinished key":     header + "{\"key\":\"a\\\n{\"end\":1}\n",
		"unfinished value":   header + "{\"key\":\"a\",\"value\":{\"n\":1}\n{\"end\":1}\n",
		"empty value":        header + "{\"key\":\"a\",\"value\":}\n{\"end\":1}\n",
	} {
		if values, err := readAll(text); err == nil || len(values) > 0 {
			t.Errorf("%s: got %q, %v", name, values, err)
		}
	}
}
