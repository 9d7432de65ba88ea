package upstream

import (
	"slices"

	"github.com/tidwall/gjson"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/pool"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// KnownTools are the definitions that a modern client's tools/list would give,
// if that is known without asking the server.
func (u *Upstream) KnownTools() (definitions []string, known bool) {
	listing := u.Listing(nil)
	if listing == nil || u.RefusesModern() {
		return nil, false
	}
	return u.cfg.Load().allowed(listing.Catalog), true
}

// KnownTools is [Upstream.KnownTools] for a session that browses.
func (c *Conversation) KnownTools() (definitions []string, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var link *pool.Link
	if c.seat != nil {
		link = c.seat.link
	}
	listing := c.u.Listing(link)
	if listing == nil {
		return nil, false
	}
	c.seen[slices.Index(wire.Lists, wire.Tools)] = listing.FirstPage
	return c.u.cfg.Load().allowed(listing.Catalog), true
}

// ProbedTools are the definitions that the last probe found and clients may
// see. They may have changed since.
func (u *Upstream) ProbedTools() []string {
	cfg, catalog := u.cfg.Load(), u.Catalog()
	if cfg.Health.Pin != "" {
		catalog = u.Pinned()
	}
	return cfg.allowed(catalog)
}

// allowed may return the catalog's own slice.
func (c *Config) allowed(catalog *healthcheck.Catalog) (definitions []string) {
	switch {
	case catalog == nil:
		return nil
	case !c.restrictsTools():
		return catalog.Definitions
	}
	return slices.DeleteFunc(slices.Clone(catalog.Definitions), func(tool string) bool { return !c.allows(gjson.Get(tool, "name").Str) })
}
