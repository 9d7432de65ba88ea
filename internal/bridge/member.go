package bridge

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/tidwall/gjson"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// Member is one legacy client's view of a shared link: a [transport.Conn] that
// behaves as a server of its own would.
type Member struct {
	hub    *Hub
	client *transport.Client
	// meta is what each of its requests to a modern server carries.
	meta string

	// Guarded by the hub's lock.
	level  string
	topics map[string]*topic
}

// Visit makes a member that hears nothing outside its own calls, and need not leave.
func (h *Hub) Visit(client *transport.Client) *Member {
	m := &Member{hub: h, client: client}
	if h.link.Modern() {
		m.meta = modernMeta(client.Hello)
	}
	return m
}

// Join adds a client, which must Leave.
func (h *Hub) Join(client *transport.Client) *Member {
	m := h.Visit(client)
	h.mu.Lock()
	h.members[m] = struct{}{}
	h.mu.Unlock()
	h.watching()
	return m
}

// Leave ends the member's subscriptions.
func (m *Member) Leave() {
	h := m.hub
	h.mu.Lock()
	delete(h.members, m)
	uris := slices.Collect(maps.Keys(m.topics))
	h.mu.Unlock()
	if len(uris) == 0 {
		return
	}
	go func() {
		for _, uri := range uris {
			_ = h.unsubscribe(h.link.Context(), m, uri) // it fails only with the link
		}
	}()
}

// Notify implements [transport.Conn].
func (m *Member) Notify(ctx context.Context, note transport.Request) error {
	if note.Method == wire.MethodRootsChanged || note.Method == wire.MethodProgress {
		return nil // these speak for one client, and the server would take them for all
	}
	return m.hub.link.Notify(ctx, note)
}

// Call implements [transport.Conn].
func (m *Member) Call(ctx context.Context, req transport.Request) (reply *wire.Message, err error) {
	h := m.hub
	switch req.Method {
	case wire.MethodInitialize:
		return wire.NewResult(req.ID, h.initializeResult(req)), nil
	case wire.MethodPing:
		if h.link.Modern() && req.Header != nil {
			err = h.send(ctx, req, wire.MethodDiscover, "{}") // only the server can judge the caller's header
		}
	case wire.MethodSetLevel:
		err = m.setLevel(ctx, req)
	case wire.MethodSubscribe:
		err = h.subscribe(ctx, m, req, req.Name)
	case wire.MethodUnsubscribe:
		err = h.unsubscribe(ctx, m, req.Name)
	case wire.MethodListen, wire.MethodDiscover:
		err = wire.Errorf(jsonrpc.CodeMethodNotFound, "%s needs protocol version %s", req.Method, wire.ModernVersion)
	default:
		return m.forward(ctx, req)
	}
	if err != nil {
		return nil, err
	}
	return wire.NewResult(req.ID, "{}"), nil
}

func (m *Member) forward(ctx context.Context, req transport.Request) (*wire.Message, error) {
	h := m.hub
	h.mu.Lock()
	level := m.level
	h.mu.Unlock()
	if req.Peer != nil {
		// Another client's wish for detail is not this one's.
		req.Peer = choosy{req.Peer, m.client.Hello.Capabilities(), cmp.Or(level, "info")}
	}
	if h.link.Modern() {
		return m.callModern(ctx, req, level)
	}
	return h.tasks.Call(ctx, h.link, req)
}

func (m *Member) setLevel(ctx context.Context, req transport.Request) error {
	level, err := Level(req.Message)
	if err == nil {
		err = m.hub.raiseLevel(ctx, req, level)
	}
	if err == nil {
		m.hub.mu.Lock()
		m.level = level
		m.hub.mu.Unlock()
	}
	return err
}

// initializeResult answers a client's handshake from the link's own.
func (h *Hub) initializeResult(hello transport.Request) string {
	greeting := h.link.Reply
	if !h.link.Modern() {
		others := wire.Members(greeting.Result(), func(name string) bool { return name == "protocolVersion" })
		return wire.Object(AgreeVersion(hello.Message, h.link.Version), others)
	}
	info := greeting.Field("_meta." + wire.Path(mcp.MetaKeyServerInfo)).Raw
	return wire.Object(
		AgreeVersion(hello.Message, wire.LegacyVersion),
		wire.Member("capabilities", h.translatedCapabilities()),
		wire.Member("serverInfo", cmp.Or(info, unnamed)),
		h.instructions())
}

// AgreeVersion is the protocolVersion member of an answer to hello: the
// client's own, unless that is unknown or newer than newest.
func AgreeVersion(hello *wire.Message, newest string) string {
	version := hello.Param("protocolVersion").Str
	if !slices.Contains(wire.LegacyVersions, version) || version > newest {
		version = newest
	}
	return wire.Member("protocolVersion", wire.Quote(version))
}

func (h *Hub) instructions() string {
	if text := h.link.Reply.Field("instructions"); text.Type == gjson.String {
		return wire.Member("instructions", text.Raw)
	}
	return ""
}

// translatedCapabilities are the server's, less tasks: those of the two eras do not match.
func (h *Hub) translatedCapabilities() string { return WithoutTasks([]byte(h.link.Capabilities)) }

var levels = []string{"debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"}

func severity(level string) int { return slices.Index(levels, level) }

// Level is the level that a logging/setLevel request asks for.
func Level(req *wire.Message) (string, error) {
	level := req.Param("level").Str
	if severity(level) < 0 {
		return "", wire.Errorf(jsonrpc.CodeInvalidParams, "level must be one of %s", strings.Join(levels, ", "))
	}
	return level, nil
}

// choosy gives a client only what it has asked for, or said that it can answer.
type choosy struct {
	transport.Peer
	capabilities []byte
	// level is that of the least severe log line that is wanted. Empty is none.
	level string
}

func (c choosy) Tell(note *wire.Message) {
	if note.Method != wire.MethodLog || c.level != "" && severity(note.Param("level").Str) >= severity(c.level) {
		c.Peer.Tell(note)
	}
}

func (c choosy) Ask(ctx context.Context, question *wire.Message) (*wire.Message, error) {
	has := func(path string) bool { return gjson.GetBytes(c.capabilities, path).IsObject() }
	able := true
	switch {
	case question.Method == wire.MethodListRoots:
		able = has("roots")
	case question.Method == wire.MethodSample:
		able = has("sampling") && (!question.Param("tools").Exists() || has("sampling.tools"))
	case question.Method == wire.MethodElicit && question.Param("mode").Str == "url":
		able = has("elicitation.url")
	case question.Method == wire.MethodElicit:
		able = has("elicitation.form") || has("elicitation") && !has("elicitation.url")
	}
	if !able {
		return nil, transport.Refusal(question, "the client has not declared that capability")
	}
	return c.Peer.Ask(ctx, question)
}
