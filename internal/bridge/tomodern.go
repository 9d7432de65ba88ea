package bridge

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/tidwall/gjson"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/pool"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

const (
	// maxRounds bounds how often one call may come back for input.
	maxRounds = 16
	// patience bounds the hub's own requests, and its wait before it listens again.
	patience = 2 * time.Second
)

// isModernKey reports whether a _meta key is one of the per-request protocol fields.
func isModernKey(name string) bool {
	switch name {
	case mcp.MetaKeyProtocolVersion, mcp.MetaKeyClientCapabilities, mcp.MetaKeyClientInfo, mcp.MetaKeyLogLevel:
		return true
	}
	return false
}

// modernMeta is the per-request fields that stand for the client's handshake.
func modernMeta(hello *wire.Message) string {
	info := hello.Param("clientInfo").Raw
	if info != "" {
		info = wire.Member(mcp.MetaKeyClientInfo, info)
	}
	return wire.Members([]byte(wire.Object(
		wire.Member(mcp.MetaKeyProtocolVersion, wire.Quote(wire.ModernVersion)),
		wire.Member(mcp.MetaKeyClientCapabilities, WithoutTasks(hello.Capabilities())), info)), nil)
}

// callModern puts a legacy client's request to a modern server, and turns the
// rounds of input that it needs into requests to the client.
func (m *Member) callModern(ctx context.Context, req transport.Request, level string) (*wire.Message, error) {
	if level != "" {
		level = wire.Member(mcp.MetaKeyLogLevel, wire.Quote(level))
	}
	first := req.WithMeta(wire.Object(m.meta, level, wire.Members(req.Meta(), isModernKey)))
	req.Message = first
	for round := range maxRounds {
		reply, err := m.hub.link.Call(ctx, req)
		if round > 0 && (errors.Is(err, pool.ErrMoved) || errors.Is(err, transport.ErrNotSent)) {
			err = fmt.Errorf("%w: its instance stopped between two rounds", transport.ErrLost)
		}
		if err != nil {
			return nil, err
		}
		if reply.ResultType != inputRequired {
			if refusal := reply.Err(); refusal != nil && req.Method == wire.MethodReadResource && refusal.Code == jsonrpc.CodeInvalidParams {
				refusal.Code = wire.CodeLegacyNotFound
				return nil, refusal
			}
			return reply, nil
		}
		answers, err := askAll(ctx, req.Peer, reply.Field("inputRequests"))
		if err != nil {
			return nil, err
		}
		if req.Message = first; answers != "{}" {
			req.Message = req.Set("params.inputResponses", answers)
		}
		if state := reply.Field("requestState"); state.Exists() {
			req.Message = req.Set("params.requestState", state.Raw)
		}
	}
	return nil, wire.Errorf(jsonrpc.CodeInternalError, "the server still asks for input after %d rounds", maxRounds)
}

// askAll puts a round's questions to the client, and returns its inputResponses.
func askAll(ctx context.Context, peer transport.Peer, questions gjson.Result) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, holdFor)
	defer cancel()
	var answers []string
	for key, asked := range questions.ForEach {
		question := wire.NewRequest(asked.Get("method").Str, cmp.Or(asked.Get("params").Raw, "{}"))
		if question.Method == wire.MethodElicit && question.Param("mode").Str == "url" {
			question = question.Set("params.elicitationId", wire.Quote(rand.Text())) // 2025-11-25 requires one
		}
		reply, err := peer.Ask(ctx, question)
		if err == nil && reply.Err() != nil {
			err = reply.Err()
		}
		if err != nil {
			return "", wire.Errorf(jsonrpc.CodeInternalError, "the server needs an answer to %s, and got none: %v", question.Method, err)
		}
		answers = append(answers, wire.Member(key.Str, string(reply.Result())))
	}
	return wire.Object(answers...), nil
}

// watchLists has a modern server tell the hub of changes to its lists.
func (h *Hub) watchLists() {
	var filter []string
	for _, list := range wire.Lists {
		if h.link.Modern() && h.link.Offers(list.Capability+".listChanged") {
			filter = append(filter, wire.Member(list.Filter, "true"))
		}
	}
	if len(filter) > 0 {
		_, _ = h.watch(h.link.Context(), strings.Join(filter, ",")) // probes still find changes of tools
	}
}

// watch keeps a listen request open with the server, for the hub's members. It
// returns when the server has first acknowledged it, or is slow to.
func (h *Hub) watch(ctx context.Context, filter string) (end func(), err error) {
	listening, end := context.WithCancel(h.link.Context())
	opened := make(chan error, 1)
	var once sync.Once
	req := h.link.Own(wire.MethodListen, wire.Object(wire.Member("notifications", wire.Object(filter))))
	req.Peer = transport.Telling(func(note *wire.Message) {
		if note.Method == wire.MethodAcknowledged {
			once.Do(func() { opened <- nil })
			return
		}
		h.Tell(note.WithMeta(wire.Object(wire.Members(note.Meta(), func(name string) bool { return name == mcp.MetaKeySubscriptionID }))))
	})
	go func() {
		for listening.Err() == nil {
			reply, err := h.link.Call(listening, req)
			if err == nil && reply.Err() != nil {
				err = reply.Err()
			}
			once.Do(func() { opened <- err })
			select {
			case <-time.After(patience):
			case <-listening.Done():
			}
		}
	}()
	select {
	case err = <-opened:
	case <-ctx.Done():
		err = context.Cause(ctx)
	case <-time.After(patience):
	}
	if err != nil {
		end()
	}
	return end, err
}
