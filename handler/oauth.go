package handler

import (
	"net/http"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/access"
)

// OAuthMetadata serves an endpoint's protected-resource metadata (RFC 9728) at
// /.well-known/oauth-protected-resource/<the endpoint's path>. The Caddyfile
// adds it for each `auth oauth`. Without it, an endpoint serves the metadata
// at its own URL, and its challenges send clients there.
type OAuthMetadata struct {
	OAuth

	server *access.OAuth
}

// CaddyModule returns the Caddy module information.
func (*OAuthMetadata) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.mcp_oauth_metadata", New: func() caddy.Module { return new(OAuthMetadata) }}
}

// Provision checks the settings.
func (m *OAuthMetadata) Provision(ctx caddy.Context) (err error) {
	m.server, err = m.resolve(ctx)
	return err
}

func (m *OAuthMetadata) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if m.server.ServeMetadata(w, r, originalURL(r)) {
		return nil
	}
	return next.ServeHTTP(w, r)
}

func (o *OAuth) resolve(ctx caddy.Context) (*access.OAuth, error) {
	var e expander
	server := serverOf(ctx)
	cfg := access.OAuthConfig{
		Issuer:   e.expand("auth oauth", o.Issuer),
		Audience: e.expandAll("audience", o.Audience),
		Scopes:   e.expandAll("scopes", o.Scopes),
		Hosts:    siteNames(server),
		Logger:   ctx.Logger(),
		Routed: func(r *http.Request, path string) bool {
			trial := r.Clone(r.Context())
			trial.Method, trial.URL.Path, trial.URL.RawPath = http.MethodGet, path, ""
			return o.servedBy(server.Routes, trial)
		},
	}
	if e.err != nil {
		return nil, e.err
	}
	return access.NewOAuth(cfg)
}

// siteNames are the hosts that server's sites are addressed by.
func siteNames(server *caddyhttp.Server) []string {
	var names []string
	repl := caddy.NewReplacer()
	for _, route := range server.Routes {
		for _, set := range route.MatcherSets {
			for _, matcher := range set {
				if hosts, ok := matcher.(*caddyhttp.MatchHost); ok {
					for _, host := range *hosts {
						names = append(names, repl.ReplaceKnown(host, ""))
					}
				}
			}
		}
	}
	return names
}

// servedBy reports whether routes lead r to this issuer's metadata. They do not
// when the endpoint is inside a block, such as handle_path, that matches only its own path.
func (o *OAuth) servedBy(routes caddyhttp.RouteList, r *http.Request) bool {
	for _, route := range routes {
		if matches, _ := route.MatcherSets.AnyMatchWithError(r); !matches {
			continue
		}
		for _, handler := range route.Handlers {
			switch handler := handler.(type) {
			case *OAuthMetadata:
				return reflect.DeepEqual(handler.OAuth, *o)
			case *caddyhttp.Subroute:
				if o.servedBy(handler.Routes, r) {
					return true
				}
			}
		}
	}
	return false
}

var (
	_ caddy.Provisioner           = (*OAuthMetadata)(nil)
	_ caddyhttp.MiddlewareHandler = (*OAuthMetadata)(nil)
)
