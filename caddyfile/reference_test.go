package caddyfile

import (
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddymcpupstream/caddy-mcp-upstream/handler"
)

const reference = "../docs/configuration.md"

func TestReferenceHasARowForEveryOption(t *testing.T) {
	text := read(t, reference)
	for _, set := range []options{
		serverOptions(new(handler.Options)), accessOptions(new(handler.Access)), serversOptions(new(handler.Servers)),
		tlsOptions(new(reverseproxy.TLSConfig)), oauthOptions(new(handler.OAuth)), healthOptions(new(handler.Health)),
	} {
		for name := range set {
			if !regexp.MustCompile("(?m)^\\| `" + name + "[ `]").Match(text) {
				t.Errorf("%s has no row for %s", reference, name)
			}
		}
	}
}

func TestReferenceNamesEveryJSONMember(t *testing.T) {
	text := read(t, reference)
	for _, config := range []any{handler.Upstream{}, handler.Servers{}, handler.Health{}, handler.Auth{}, handler.Key{}, handler.OAuth{}, handler.HealthCall{}} {
		for _, field := range reflect.VisibleFields(reflect.TypeOf(config)) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name != "" && !regexp.MustCompile("[`\"]"+name+"[ `\"]").Match(text) {
				t.Errorf("%s does not name the JSON member %s", reference, name)
			}
		}
	}
}
