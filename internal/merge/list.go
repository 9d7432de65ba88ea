package merge

import (
	"context"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/tidwall/gjson"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/bridge"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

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
