package merge

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/tidwall/gjson"
	"go.uber.org/zap"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/bridge"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/upstream"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

const (
	// patience is how long a list waits for one member.
	patience = time.Second
	// persistence is how long the search for a resource does, if no quicker member has it.
	persistence = 10 * time.Second
)

// offering is one member's part of a list, as JSON text.
type offering struct {
	server string
	items  []string
}

// list answers with all of a list on one page, in the order of the members' names.
func (v view) list(ctx context.Context, req transport.Request, list wire.List) (*wire.Message, error) {
	if req.Param("cursor").Str != "" {
		return nil, wire.Errorf(jsonrpc.CodeInvalidParams, "the merged server's lists have one page, so no cursor is valid")
	}
	var parts []string
	if offerings := v.gather(ctx, req, list, patience); list.Capability == wire.Resources.Capability {
		parts = distinct(offerings)
	} else {
		parts = v.members.Load().renamed(list, offerings)
	}
	size := len(list.Items) + len(`,"":[]`)
	for _, part := range parts {
		size += len(part) + 1
	}
	reply := wire.NewResult(req.ID, "{}")
	if req.Client == nil {
		reply = bridge.Modernize(req.Method, reply)
	}
	others := wire.Members(reply.Result(), nil)
	return reply.RewriteResult(size, func(out []byte) []byte {
		out = wire.AppendNext(append(append(out, '{'), others...), wire.Member(list.Items, "["))
		for _, part := range parts {
			out = wire.AppendNext(out, part)
		}
		return append(out, "]}"...)
	}), nil
}

// distinct gives each URI to the first server that offers it.
func distinct(offerings []offering) (items []string) {
	seen := make(map[string]bool)
	for _, o := range offerings {
		for _, item := range o.items {
			if uri := address(item); !seen[uri] {
				seen[uri], items = true, append(items, item)
			}
		}
	}
	return items
}

// address is the URI of a resource, or the URI template of a template.
func address(item string) string {
	if uri := gjson.Get(item, "uri"); uri.Exists() {
		return uri.Str
	}
	return gjson.Get(item, "uriTemplate").Str
}

// gather gets a list from every member that can serve it. Those that must be
// asked are asked side by side.
func (v view) gather(ctx context.Context, req transport.Request, list wire.List, limit time.Duration) []offering {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	members := v.members.Load()
	offerings := make([]offering, len(members.names))
	var fetches sync.WaitGroup
	for i, name := range members.names {
		u := members.byName[name]
		if !serves(u) || !u.Offers(list.Capability) || req.Client == nil && u.RefusesModern() {
			continue
		}
		o, known := &offerings[i], false
		if o.server = name; list == wire.Tools {
			o.items, known = v.conn(u).KnownTools()
		}
		if !known {
			fetches.Go(func() { o.items = v.fetch(ctx, req, list, u) })
		}
	}
	fetches.Wait()
	return offerings
}

func (v view) fetch(ctx context.Context, req transport.Request, list wire.List, u *upstream.Upstream) []string {
	// A list is no occasion for progress or questions, so no peer hears of any.
	req.Browse, req.Peer = true, transport.Deaf
	call := func(ctx context.Context, method, params string) (*wire.Message, error) {
		m := wire.NewRequest(method, params)
		if req.Client == nil {
			m = m.WithMeta(string(req.Meta()))
		}
		return v.conn(u).Call(ctx, req.With(m))
	}
	items, err := collect(ctx, call, list)
	switch late := errors.Is(err, context.DeadlineExceeded); {
	case late && list == wire.Tools:
		return u.ProbedTools()
	case late && !u.KnowsCallers(): // or it may show the gateway what it would not show this caller
		return v.standIn(u, list)
	case err != nil:
		leaveOut(u, list, err)
	}
	return items
}

// collect gets every page of a list. A server that lacks the method has no items.
func collect(ctx context.Context, call healthcheck.Caller, list wire.List) (items []string, err error) {
	err = healthcheck.Pages(ctx, call, list, func(item gjson.Result) { items = append(items, item.Raw) })
	if refusal, ok := errors.AsType[*wire.Error](err); err == nil || ok && refusal.Code == jsonrpc.CodeMethodNotFound {
		return items, nil
	}
	return nil, err
}

func leaveOut(u *upstream.Upstream, list wire.List, err error) {
	u.Config().Logger.Warn("left out of a merged list", zap.String("method", list.Method), zap.String("error", u.Redact(err.Error())))
}
