// Package access decides who may call an MCP endpoint: by where a request
// comes from, by its Origin, and by the key or OAuth token that it carries.
package access

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
)

// APIKeyHeader is the header that may carry a key in place of Authorization.
const APIKeyHeader = "X-Api-Key"

// Config describes who may call. The zero value admits only local requests and
// users that an earlier handler has authenticated.
type Config struct {
	// Open admits everyone.
	Open    bool
	Keys    []Key
	OAuth   *OAuth
	Origins []string
}

// Key is one user's secret.
type Key struct{ User, Secret string }

// Refusal is why a request may not pass. Message is fit to show the client.
type Refusal struct {
	Status  int
	Message string
}

// digest stands in for a secret in look-ups, so that their timing says nothing
// about the secret.
type digest = [sha256.Size]byte

func digestOf(secret string) digest {
	var onStack [1024]byte
	return sha256.Sum256(append(onStack[:0], secret...))
}

// Guard applies a [Config].
type Guard struct {
	open    bool
	users   map[digest]string
	oauth   *OAuth
	origins map[string]bool
}

// New checks cfg and returns its guard.
func New(cfg Config) (*Guard, error) {
	g := &Guard{open: cfg.Open, oauth: cfg.OAuth, users: map[digest]string{}, origins: map[string]bool{}}
	for _, key := range cfg.Keys {
		if key.User == "" || key.Secret == "" || key.Secret != strings.TrimSpace(key.Secret) {
			return nil, fmt.Errorf("auth key %q needs a user, and a secret that is not empty and has no space around it", key.User)
		}
		sum := digestOf(key.Secret)
		if other, taken := g.users[sum]; taken && other != key.User {
			return nil, fmt.Errorf("auth key: users %q and %q have the same secret; give each its own", other, key.User)
		}
		g.users[sum] = key.User
	}
	for _, origin := range cfg.Origins {
		canonical, err := ParseOrigin(origin)
		if err != nil {
			return nil, fmt.Errorf("allow_origins: %w", err)
		}
		g.origins[canonical] = true
	}
	return g, nil
}

// Identify returns the user behind r, which is empty for an anonymous caller.
// path is the path that the client asked for, before rewrites, and known is the
// user that an earlier handler has authenticated. A challenge goes to w's header.
func (g *Guard) Identify(w http.ResponseWriter, r *http.Request, path, known string) (string, *Refusal) {
	if len(g.users) == 0 && g.oauth == nil {
		if g.open || known != "" || isLocal(r) {
			return known, nil
		}
		return "", &Refusal{http.StatusForbidden, "this endpoint has no `auth` setting, so it serves only direct loopback clients; " +
			"add `auth key`, `auth oauth` or `auth none` to its config"}
	}

	if key := first(r.Header, APIKeyHeader); key != "" {
		if user, ok := g.users[digestOf(key)]; ok {
			return user, nil
		}
	}
	credential, isBearer := cutBearer(first(r.Header, "Authorization"))
	sum := digestOf(credential)
	if user, ok := g.users[sum]; ok {
		return user, nil
	}
	switch {
	case g.oauth == nil:
		w.Header().Set("WWW-Authenticate", `Bearer realm="mcp"`)
		return "", &Refusal{http.StatusUnauthorized, "a valid key is required: send it as `Authorization: Bearer <key>` or `X-API-Key: <key>`"}
	case !isBearer:
		return "", g.oauth.challenge(w, r, path, "", "an OAuth access token is required: send it as `Authorization: Bearer <token>`")
	}
	return g.oauth.identify(w, r, path, credential, sum)
}

// cutBearer strips the Bearer scheme, whose case is free, if value has it.
func cutBearer(value string) (credential string, found bool) {
	scheme, rest, _ := strings.Cut(value, " ")
	if strings.EqualFold(scheme, "Bearer") && rest != "" {
		return strings.TrimLeft(rest, " "), true
	}
	return value, false
}

// first is Header.Get for a name that is already canonical.
func first(h http.Header, name string) string {
	if values := h[name]; len(values) > 0 {
		return values[0]
	}
	return ""
}
