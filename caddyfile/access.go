package caddyfile

import (
	"math"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddymcpupstream/caddy-mcp-upstream/handler"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/access"
)

// accessOptions are the options that say who may call.
func accessOptions(a *handler.Access) options {
	return options{
		"auth": {repeatable: true, parse: func(d *caddyfile.Dispenser) error {
			if a.Auth == nil {
				a.Auth = new(handler.Auth)
			}
			return parseAuth(d, a.Auth)
		}},
		"allow_origins": repeatable(words("<origins…>", 1, math.MaxInt, func(origins []string) error {
			for _, origin := range origins {
				if _, err := access.ParseOrigin(origin); err != nil && !strings.Contains(origin, "{") {
					return err
				}
			}
			a.AllowOrigins = append(a.AllowOrigins, origins...)
			return nil
		})),
	}
}

// parseAuth quotes no argument in its errors, since one may be a secret.
func parseAuth(d *caddyfile.Dispenser, auth *handler.Auth) error {
	args := d.RemainingArgs()
	is := func(kind string, count int) bool { return len(args) == count+1 && args[0] == kind }
	switch {
	case is("none", 0):
		auth.None = true
	case is("upstream", 0):
		auth.Upstream = true
	case is("key", 2):
		auth.Keys = append(auth.Keys, handler.Key{User: args[1], Secret: args[2]})
	case is("oauth", 1) && auth.OAuth != nil:
		return d.Err("auth oauth is given twice; an endpoint has one issuer")
	case is("oauth", 1):
		auth.OAuth = &handler.OAuth{Issuer: args[1]}
		return parseBlock(d, oauthOptions(auth.OAuth))
	default:
		return d.Err("wrong arguments; write `auth key <user> <secret>`, `auth oauth <issuer>`, `auth upstream` or `auth none`")
	}
	return nil
}

func oauthOptions(o *handler.OAuth) options {
	return options{"audience": list("<audiences…>", &o.Audience), "scopes": list("<scopes…>", &o.Scopes)}
}
