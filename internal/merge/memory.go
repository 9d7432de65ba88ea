package merge

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// memoryLife is how long a user's memory outlasts its last use.
const memoryLife = 5 * time.Minute

// memory is what is kept of the members' lists for one legacy session, or for
// one user's modern requests. Lists can differ by client, so none is shared.
type memory struct {
	directory atomic.Pointer[directory]
	// standbys has a *standby under a listKey.
	standbys sync.Map
	// announce tells the client that a list has changed.
	announce func(wire.List)
	// expiry is nil for a session's.
	expiry *time.Timer
}

type listKey struct{ server, list string }

// userChange is a list that has changed for one user.
type userChange struct {
	user string
	list wire.List
}

func (s *Server) memoryOf(user string) *memory {
	s.mu.Lock()
	defer s.mu.Unlock()
	if m := s.memories[user]; m != nil {
		m.expiry.Reset(memoryLife)
		return m
	}
	s.memories[user] = &memory{
		announce: func(list wire.List) { s.userChanges.Send(userChange{user, list}) },
		expiry: time.AfterFunc(memoryLife, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.memories, user)
		}),
	}
	return s.memories[user]
}

func (m *memory) standby(key listKey) *standby {
	stored, _ := m.standbys.LoadOrStore(key, new(standby))
	return stored.(*standby)
}
