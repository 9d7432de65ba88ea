// Package caddyfile turns the mcp_upstream, mcp_servers and mcp_health
// directives into the JSON config of package handler.
package caddyfile

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpupstream/caddy-mcp-upstream/handler"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/access"
)

func init() {
	httpcaddyfile.RegisterDirective("mcp_upstream", parseUpstream)
	httpcaddyfile.RegisterDirective("mcp_servers", parseServers)
	httpcaddyfile.RegisterHandlerDirective("mcp_health", parseHealth)

	// All three follow Caddy's authentication and encode. Health also precedes
	// handle and route blocks, so that no catch-all hides it.
	httpcaddyfile.RegisterDirectiveOrder("mcp_health", httpcaddyfile.Before, "invoke")
	httpcaddyfile.RegisterDirectiveOrder("mcp_servers", httpcaddyfile.Before, "reverse_proxy")
	httpcaddyfile.RegisterDirectiveOrder("mcp_upstream", httpcaddyfile.Before, "reverse_proxy")
}

// parseUpstream reads:
//
//	mcp_upstream [<matcher>] <name> {
//		<options>
//	}
func parseUpstream(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	matcher, err := h.ExtractMatcherSet()
	if err != nil {
		return nil, err
	}
	h.Next()
	var u handler.Upstream
	if !h.AllArgs(&u.Name) {
		return nil, h.Err("mcp_upstream needs one name; write `mcp_upstream [<matcher>] <name> { … }`")
	}
	start := *h.Dispenser
	if err := parseBlock(h.Dispenser, serverOptions(&u.Options), accessOptions(&u.Access)); err != nil {
		return nil, err
	}
	if err := u.Check(); err != nil {
		return nil, start.Errf("upstream %q: %w", u.Name, err)
	}
	return append(metadataRoute(h, matcher, u.Auth), h.NewRoute(matcher, &u)...), nil
}

// parseServers reads:
//
//	mcp_servers <prefix> [<files…>] {
//		<options>
//		upstream <name> {
//			<options>
//		}
//	}
func parseServers(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	var s handler.Servers
	if !h.Args(&s.Prefix) {
		return nil, h.Err("mcp_servers needs a path; write `mcp_servers <prefix> [<files…>]`")
	}
	s.Files = h.RemainingArgs()
	start := *h.Dispenser
	if err := parseBlock(h.Dispenser, serverOptions(&s.Defaults), accessOptions(&s.Access), serversOptions(&s)); err != nil {
		return nil, err
	}
	if err := s.Check(); err != nil {
		return nil, start.WrapErr(err)
	}
	// Two sites may use one prefix for different servers.
	key := "mcp_servers " + s.Prefix
	earlier, _ := h.State[key].(int)
	h.State[key] = earlier + 1
	if earlier > 0 && s.Name == "" {
		s.Name = fmt.Sprintf("%s#%d", s.Prefix, earlier+1)
	}
	matcher := pathMatcher(h, strings.TrimSuffix(s.Prefix, "/")+"*")
	if s.Prefix == "/" {
		matcher = nil
	}
	return append(metadataRoute(h, matcher, s.Auth), h.NewRoute(matcher, &s)...), nil
}

// parseHealth reads:
//
//	mcp_health [<matcher>] [<names…>] {
//		verbose
//	}
func parseHealth(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	h.Next()
	health := &handler.Health{Names: h.RemainingArgs()}
	return health, parseBlock(h.Dispenser, healthOptions(health))
}

// metadataRoute serves OAuth metadata at the well-known twin of each path that
// an endpoint's matcher takes.
func metadataRoute(h httpcaddyfile.Helper, endpoint caddy.ModuleMap, auth *handler.Auth) []httpcaddyfile.ConfigValue {
	if auth == nil || auth.OAuth == nil {
		return nil
	}
	var paths []string
	if json.Unmarshal(endpoint["path"], &paths) != nil {
		paths = []string{"*"}
	}
	for i, path := range paths {
		if path == "/" || path == "/*" {
			path = path[1:] // RFC 9728 drops the root's slash
		}
		paths[i] = access.MetadataPath + path
	}
	matcher := pathMatcher(h, paths...)
	if host, ok := endpoint["host"]; ok {
		matcher["host"] = host
	}
	return h.NewRoute(matcher, &handler.OAuthMetadata{OAuth: *auth.OAuth})
}

func pathMatcher(h httpcaddyfile.Helper, paths ...string) caddy.ModuleMap {
	return caddy.ModuleMap{"path": h.JSON(caddyhttp.MatchPath(paths))}
}
