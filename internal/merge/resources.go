package merge

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/yosida95/uritemplate/v3"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// directoryLife is how long a directory is trusted for a URI that it has.
const directoryLife = 5 * time.Second

// directory says which member has which resource, as one client sees them. It
// is never changed once made.
type directory struct {
	made      time.Time
	owners    map[string]string
	templates []template
	// schemes has the members that list any URI of each scheme.
	schemes map[string][]string
}

type template struct {
	*uritemplate.Template
	server string
}

// owners are the members that may have uri, the likeliest first. It belongs to
// the first that lists it, or else to the first with a template that fits. One
// that only a tool has named may be with any that lists URIs of its scheme.
func (v view) owners(ctx context.Context, req transport.Request, uri string) []string {
	cache := &v.memory().directory
	d := cache.Load()
	if d != nil && time.Since(d.made) < directoryLife {
		if owner := d.find(uri); v.serving(owner) {
			return []string{owner}
		}
	}
	for _, limit := range []time.Duration{patience, persistence} {
		var resources []offering
		var listing sync.WaitGroup
		began := time.Now()
		listing.Go(func() { resources = v.gather(ctx, req, wire.Resources, limit) })
		templates := v.gather(ctx, req, wire.Templates, limit)
		listing.Wait()
		if d = newDirectory(resources, templates); ctx.Err() == nil {
			cache.Store(d)
		}
		if owner := d.find(uri); owner != "" {
			return []string{owner}
		}
		if time.Since(began) < limit {
			break // no member was too slow
		}
	}
	return d.schemes[scheme(uri)]
}

func (s *Server) serving(name string) bool {
	u := s.members.Load().byName[name]
	return u != nil && serves(u)
}

func newDirectory(resources, templates []offering) *directory {
	d := &directory{made: time.Now(), owners: make(map[string]string), schemes: make(map[string][]string)}
	for i, o := range slices.Concat(resources, templates) {
		for _, item := range o.items {
			uri := address(item)
			if d.owners[uri] == "" {
				d.owners[uri] = o.server
			}
			if servers := d.schemes[scheme(uri)]; !slices.Contains(servers, o.server) {
				d.schemes[scheme(uri)] = append(servers, o.server)
			}
			if i < len(resources) {
				continue
			}
			if parsed, err := uritemplate.New(uri); err == nil {
				d.templates = append(d.templates, template{parsed, o.server})
			}
		}
	}
	return d
}

func (d *directory) find(uri string) string {
	if owner := d.owners[uri]; owner != "" {
		return owner
	}
	for _, t := range d.templates {
		if t.Regexp().MatchString(uri) {
			return t.server
		}
	}
	return ""
}

func scheme(uri string) string {
	scheme, _, _ := strings.Cut(uri, ":")
	return scheme
}

func (v view) callResource(ctx context.Context, req transport.Request, uri string) (reply *wire.Message, err error) {
	missing := wire.Errorf(jsonrpc.CodeInvalidParams, "no server has the resource %.200q", uri)
	missing.Data = json.RawMessage(wire.Object(wire.Member("uri", wire.Quote(uri))))
	if err = missing; req.Client != nil {
		missing.Code = wire.CodeLegacyNotFound
	}
	for _, server := range v.owners(ctx, req, uri) {
		if reply, err = v.call(ctx, server, req); err == nil && reply.Err() == nil {
			break
		}
	}
	return reply, err
}
