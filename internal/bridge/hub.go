// Package bridge lets many clients share one link, whichever protocol era each
// side speaks. Traffic between a client and a link of its own does not pass
// through it, nor does that between a modern client and a modern server.
package bridge

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/pool"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// Hub holds what the clients of one link have in common: its one handshake,
// its subscriptions and its log level.
type Hub struct {
	link  *pool.Link
	tasks *Tasks
	// turn orders the requests that change what the server holds for us.
	turn     chan struct{}
	watching func()

	mu      sync.Mutex
	members map[*Member]struct{}
	topics  map[string]*topic
	// level is the most verbose that a legacy server has been asked for.
	level string
}

// topic is a resource that the server sends updates of.
type topic struct {
	members map[*Member]struct{}
	// end tells the server that nobody wants them any more.
	end func()
}

// NewHub takes over what the link's server says outside any call.
func NewHub(link *pool.Link, tasks *Tasks) *Hub {
	h := &Hub{
		link: link, tasks: tasks, turn: make(chan struct{}, 1),
		members: make(map[*Member]struct{}), topics: make(map[string]*topic),
	}
	h.watching = sync.OnceFunc(h.watchLists)
	link.SetOwner(h)
	return h
}

// Tell implements [transport.Peer]. What has no sure owner is dropped.
func (h *Hub) Tell(note *wire.Message) {
	if owner := h.tasks.owner(h.link, note); owner != nil {
		owner.Peer.Tell(note)
		return
	}
	var audience []*Member
	h.mu.Lock()
	if wire.IsListChange(note.Method) {
		for m := range h.members {
			audience = append(audience, m)
		}
	}
	// An update may be of something inside the resource that was subscribed to.
	for uri := note.Name; note.Method == wire.MethodResourceUpdated && uri != ""; uri = parent(uri) {
		if t := h.topics[uri]; t != nil {
			for m := range t.members {
				if uri == note.Name || !slices.Contains(audience, m) {
					audience = append(audience, m)
				}
			}
		}
	}
	h.mu.Unlock()
	for _, m := range audience {
		m.client.Peer.Tell(note)
	}
}

// parent goes from a/b/c to a/b/ and from there to a/b.
func parent(uri string) string {
	if trimmed, ok := strings.CutSuffix(uri, "/"); ok {
		return trimmed
	}
	return uri[:strings.LastIndexByte(uri, '/')+1]
}

// Ask implements [transport.Peer].
func (h *Hub) Ask(ctx context.Context, question *wire.Message) (*wire.Message, error) {
	if owner := h.tasks.owner(h.link, question); owner != nil {
		return choosy{Peer: owner.Peer, capabilities: owner.Hello.Capabilities()}.Ask(ctx, question)
	}
	return transport.Telling(nil).Ask(ctx, question)
}

func (h *Hub) takeTurn(ctx context.Context) (done func(), err error) {
	select {
	case h.turn <- struct{}{}:
		return func() { <-h.turn }, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// subscribe has the server send updates of uri, unless it already does.
func (h *Hub) subscribe(ctx context.Context, m *Member, req transport.Request, uri string) error {
	done, err := h.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	h.mu.Lock()
	t := h.topics[uri]
	h.mu.Unlock()
	if t == nil {
		t = &topic{members: make(map[*Member]struct{})}
		if t.end, err = h.openTopic(ctx, req, uri); err != nil {
			return err
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.topics[uri], t.members[m] = t, struct{}{}
	m.uris = append(slices.DeleteFunc(m.uris, func(u string) bool { return u == uri }), uri)
	return nil
}

func (h *Hub) openTopic(ctx context.Context, req transport.Request, uri string) (end func(), err error) {
	if h.link.Modern() {
		return h.watch(ctx, wire.Member("resourceSubscriptions", "["+wire.Quote(uri)+"]"))
	}
	params := wire.Object(wire.Member("uri", wire.Quote(uri)))
	header := req.Header
	end = func() {
		ctx, cancel := context.WithTimeout(h.link.Context(), patience)
		defer cancel()
		// If this fails, updates still come, and go to nobody.
		_ = h.send(ctx, transport.Request{Header: header}, wire.MethodUnsubscribe, params)
	}
	return end, h.send(ctx, req, wire.MethodSubscribe, params)
}

// unsubscribe ends the server's subscription with the last member's.
func (h *Hub) unsubscribe(ctx context.Context, m *Member, uri string) error {
	done, err := h.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	h.mu.Lock()
	m.uris = slices.DeleteFunc(m.uris, func(u string) bool { return u == uri })
	t, last := h.topics[uri], false
	if t != nil {
		delete(t.members, m)
		if last = len(t.members) == 0; last {
			delete(h.topics, uri)
		}
	}
	h.mu.Unlock()
	if last {
		t.end()
	}
	return nil
}

// raiseLevel has a legacy server log at least as much as level asks for.
func (h *Hub) raiseLevel(ctx context.Context, req transport.Request, level string) error {
	enough := func() bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		return h.level != "" && severity(h.level) <= severity(level)
	}
	if h.link.Modern() || enough() {
		return nil
	}
	done, err := h.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	if enough() {
		return nil
	}
	if err = h.send(ctx, req, wire.MethodSetLevel, wire.Object(wire.Member("level", wire.Quote(level)))); err == nil {
		h.mu.Lock()
		h.level = level
		h.mu.Unlock()
	}
	return err
}

// send makes a request of the hub's own. A server's refusal is the error.
func (h *Hub) send(ctx context.Context, cause transport.Request, method, params string) error {
	reply, err := h.link.Call(ctx, transport.Request{Message: wire.NewRequest(method, params), Header: cause.Header})
	if err == nil && reply.Err() != nil {
		return reply.Err()
	}
	return err
}
