package merge

import (
	"slices"
	"sync"
	"time"
)

// standbyTimeout is how long a slow member's list is awaited in the background.
const standbyTimeout = time.Minute

// standby is one client's copy of a list that a member is too slow to give in time.
type standby struct {
	mu    sync.Mutex
	items []string
	// stale says that the copy has been used since the last fetch began.
	fetching, stale bool
}

// use gives the copy, and has it fetched anew. If that alters it, changed is called.
func (b *standby) use(fetch func() []string, changed func()) []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.stale = b.fetching; !b.fetching {
		b.fetching = true
		go b.refresh(fetch, changed)
	}
	return b.items
}

func (b *standby) refresh(fetch func() []string, changed func()) {
	for again := true; again; {
		items := fetch()
		b.mu.Lock()
		same := slices.Equal(items, b.items)
		again = b.stale
		b.items, b.fetching, b.stale = items, again, false
		b.mu.Unlock()
		if !same {
			changed()
		}
	}
}
