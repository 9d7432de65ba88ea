package merge

import (
	"slices"
	"testing"
	"testing/synctest"
)

func TestStandbyFetchesOnceMoreIfUsedDuringAFetch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b standby
		answers, changes := make(chan []string), make(chan struct{}, 8)
		use := func(want ...string) {
			t.Helper()
			if got := b.use(func() []string { return <-answers }, func() { changes <- struct{}{} }); !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
		}
		answer := func(wantChanges int, items ...string) {
			t.Helper()
			answers <- items
			if synctest.Wait(); len(changes) != wantChanges {
				t.Errorf("after %v: got %d changes, want %d", items, len(changes), wantChanges)
			}
		}

		use()
		use()
		use()
		answer(1, "a")
		answer(2, "b")
		use("b")
		answer(2, "b")
		use("b")
		answer(3) // a fetch that fails empties the copy
		// A fetch beyond these would still be waiting, which fails the bubble.
	})
}
