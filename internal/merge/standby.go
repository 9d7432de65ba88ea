package merge

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/upstream"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

const (
	// standbyTimeout is how long the gateway waits for a slow member's list.
	standbyTimeout = time.Minute
	// standbyRest follows each such fetch, so that a list which differs every
	// time does not have clients listing without pause.
	standbyRest = 10 * time.Second
)

// standby is the gateway's own copy of a list that has been too slow for a client.
type standby struct {
	mu    sync.Mutex
	items []string
	// busy holds from the start of a fetch until the end of the rest after it.
	// used says that the items have been given out in that time.
	busy, used bool
}

// standIn is what a member contributes in place of a list that did not come in
// time. It has the list fetched, and tells clients if that turns out otherwise.
func (s *Server) standIn(u *upstream.Upstream, list wire.List) []string {
	stored, _ := s.members.Load().standbys.LoadOrStore(listKey{u.Config().Name, list.Items}, new(standby))
	b := stored.(*standby)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used = b.busy; !b.busy {
		b.busy = true
		go s.refresh(b, u, list)
	}
	return b.items
}

func (s *Server) refresh(b *standby, u *upstream.Upstream, list wire.List) {
	ctx, cancel := context.WithTimeout(context.Background(), standbyTimeout)
	defer cancel()
	items, err := collect(ctx, u.CallOwn, list)
	if err != nil {
		leaveOut(u, list, err)
	}
	b.mu.Lock()
	changed := err == nil && !slices.Equal(items, b.items)
	if changed {
		b.items = items
	}
	b.mu.Unlock()
	if changed {
		s.changes.Send(struct{}{})
	}
	time.AfterFunc(standbyRest, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.busy, b.used = b.used, false; b.busy {
			go s.refresh(b, u, list)
		}
	})
}
