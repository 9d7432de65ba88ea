// Package upstream is one MCP server as its clients see it: it finds each
// request a link of the right era and isolation, retries what is safe to
// retry, applies tool policy, and carries sessions from one link to the next.
package upstream

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/bridge"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/pool"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
)

// Config describes an upstream.
type Config struct {
	pool.Config
	// AllowTools and DenyTools are globs. Deny wins, and ignores letter case.
	AllowTools, DenyTools []string
	// RequestHeader gives the fields for a dialled server that depend on the
	// client's HTTP request, whose values ctx has. It may be nil.
	RequestHeader func(ctx context.Context) http.Header
}

// Upstream is a [transport.Server]. It outlives any one config.
type Upstream struct {
	*pool.Pool
	cfg      atomic.Pointer[Config]
	sessions atomic.Int64
	held     bridge.Held
	tasks    bridge.Tasks
	// Changes announces each change of tools or of health.
	Changes Feed[pool.EventKind]

	mu   sync.RWMutex
	hubs map[*pool.Link]*bridge.Hub
}

// New makes an upstream that does nothing until Start.
func New(cfg Config) *Upstream {
	u := &Upstream{hubs: make(map[*pool.Link]*bridge.Hub)}
	u.cfg.Store(&cfg)
	u.Pool = pool.New(cfg.Config, func(event pool.Event) {
		if event.Kind != pool.Probed && event.Kind != pool.Retried {
			u.Changes.Send(event.Kind)
		}
	})
	return u
}

// Configure applies a new config. Sessions go on under it.
func (u *Upstream) Configure(cfg Config) {
	old := u.cfg.Swap(&cfg)
	u.Pool.Configure(cfg.Config)
	if !slices.Equal(old.AllowTools, cfg.AllowTools) || !slices.Equal(old.DenyTools, cfg.DenyTools) {
		u.Changes.Send(pool.ToolsChanged)
	}
}

// Drain refuses new calls, and waits until those that run have ended and every
// instance has stopped.
func (u *Upstream) Drain(ctx context.Context) error {
	defer u.Changes.Send(pool.Unhealthy)
	return u.Pool.Drain(ctx)
}

// Close lets running calls finish, and stops every process.
func (u *Upstream) Close() {
	u.held.Abandon()
	u.Pool.Close()
}

// Status is the upstream's stored state.
func (u *Upstream) Status(detail pool.Detail) healthcheck.Server {
	status := u.Pool.Status(detail)
	status.Sessions = int(u.sessions.Load())
	return status
}

// hub is where the clients that share link meet.
func (u *Upstream) hub(link *pool.Link) *bridge.Hub {
	u.mu.RLock()
	hub := u.hubs[link]
	u.mu.RUnlock()
	if hub != nil {
		return hub
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.hubs[link] == nil {
		u.hubs[link] = bridge.NewHub(link, &u.tasks)
		context.AfterFunc(link.Context(), func() {
			u.mu.Lock()
			defer u.mu.Unlock()
			delete(u.hubs, link)
		})
	}
	return u.hubs[link]
}

// KnowsCallers reports whether the server is sent headers that depend on the caller.
func (u *Upstream) KnowsCallers() bool { return u.cfg.Load().RequestHeader != nil }

// withHeader adds the fields that this upstream wants from the client's request.
func (u *Upstream) withHeader(ctx context.Context, req transport.Request) transport.Request {
	if requestHeader := u.cfg.Load().RequestHeader; requestHeader != nil {
		header := http.Header{}
		maps.Copy(header, req.Header)
		maps.Copy(header, requestHeader(ctx))
		req.Header = header
	}
	return req
}

// Feed passes values to whoever is watching. Its zero value is ready for use.
type Feed[T any] struct {
	mu       sync.Mutex
	watchers map[*func(T)]struct{}
}

// Watch has see called with each value, until stop is. It must not block.
func (f *Feed[T]) Watch(see func(T)) (stop func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.watchers == nil {
		f.watchers = make(map[*func(T)]struct{})
	}
	f.watchers[&see] = struct{}{}
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watchers, &see)
	}
}

// Send passes value to every watcher.
func (f *Feed[T]) Send(value T) {
	f.mu.Lock()
	watchers := slices.Collect(maps.Keys(f.watchers))
	f.mu.Unlock()
	for _, see := range watchers {
		(*see)(value)
	}
}
