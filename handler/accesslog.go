package handler

import (
	"context"
	"reflect"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/access"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/session"
)

// maxLoggedName bounds the method and tool names, which the client chooses.
const maxLoggedName = 128

// callInfo is what placeholders and the access log say about one HTTP request.
type callInfo struct {
	target *target
	user   string

	mu                              sync.Mutex
	upstream, method, tool, outcome string
}

func (c *callInfo) done(outcome session.Outcome) {
	upstream, tool := c.target.record(outcome)
	if outcome.Detached {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.upstream, c.method, c.tool, c.outcome = upstream, clip(outcome.Method), clip(tool), outcome.Result
}

func clip(name string) string {
	if len(name) <= maxLoggedName {
		return name
	}
	return strings.ToValidUTF8(name[:maxLoggedName], "")
}

func (c *callInfo) placeholder(key string) (any, bool) {
	if key == userPlaceholder && c.user != "" {
		return c.user, true
	}
	name, ours := strings.CutPrefix(key, "http.mcp.")
	if !ours {
		return nil, false
	}
	return c.field(name)
}

func (c *callInfo) field(name string) (string, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch name {
	case "upstream":
		return c.upstream, true
	case "method":
		return c.method, true
	case "tool":
		return c.tool, true
	case "outcome":
		return c.outcome, true
	}
	return "", false
}

func (c *callInfo) addToLog(ctx context.Context) {
	extra := ctx.Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields)
	for _, key := range [...]string{"mcp_upstream", "mcp_method", "mcp_tool", "mcp_outcome"} {
		if value, _ := c.field(strings.TrimPrefix(key, "mcp_")); value != "" {
			extra.Set(zap.String(key, value))
		}
	}
}

// redactKeysInLogs makes server treat X-API-Key as it treats Authorization.
// Caddy copies a request for its logs before any handler sees it, and has no
// setting for more credential headers, so this reaches for its private loggers.
func redactKeysInLogs(server *caddyhttp.Server, log *zap.Logger) {
	for _, name := range []string{"accessLogger", "errorLogger"} {
		field := reflect.ValueOf(server).Elem().FieldByName(name)
		if !field.IsValid() || field.Type() != reflect.TypeFor[*zap.Logger]() {
			log.Warn("this version of Caddy may log X-API-Key headers; delete request>headers>X-Api-Key with a log filter")
			return
		}
		if logger := (*zap.Logger)(field.UnsafePointer()); logger != nil {
			if _, wrapped := logger.Core().(keyRedactor); !wrapped {
				*logger = *logger.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return keyRedactor{core} }))
			}
		}
	}
}

// keyRedactor blanks the key in the copy of a request that Caddy logs.
type keyRedactor struct{ zapcore.Core }

func (k keyRedactor) With(fields []zapcore.Field) zapcore.Core {
	for _, field := range fields {
		if request, ok := field.Interface.(caddyhttp.LoggableHTTPRequest); ok && !request.ShouldLogCredentials && request.Header[access.APIKeyHeader] != nil {
			request.Header.Set(access.APIKeyHeader, "REDACTED")
		}
	}
	return k.Core.With(fields)
}
