package pool

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// ErrTimeout is a call that passed call_timeout.
var ErrTimeout = errors.New("no reply and no progress within call_timeout")

// call is a request in flight. It stands in for the caller's peer, to see progress.
type call struct {
	link    *Link
	request *wire.Message
	peer    transport.Peer
	gone    <-chan struct{}
	cancel  context.CancelCauseFunc

	// Guarded by the pool's lock.
	timer     *time.Timer
	heard     time.Time
	suspected bool
}

func (c *call) begin() {
	cfg := c.link.pool.Config()
	c.link.calls[c] = struct{}{}
	c.link.inst.inFlight++
	c.heard, c.timer = time.Now(), time.AfterFunc(min(cfg.Health.Timeout, cfg.CallTimeout), c.review)
}

func (c *call) end() {
	c.timer.Stop()
	delete(c.link.calls, c)
	c.link.inst.inFlight--
	if c.request.Method == wire.MethodCallTool {
		c.link.doubts.Add(1) // a change that a call made may be announced after its reply
	}
}

// review looks at a call that is taking its time.
func (c *call) review() {
	l, p, cfg := c.link, c.link.pool, c.link.pool.Config()
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, running := l.calls[c]; !running {
		return
	}
	silent := time.Since(c.heard)
	switch {
	case silent >= cfg.CallTimeout:
		c.cancel(fmt.Errorf("%w (%s)", ErrTimeout, cfg.CallTimeout))
		return
	case silent < cfg.Health.Timeout:
		c.suspected = false
	case l.ctx.Err() != nil && c.forsaken():
		c.cancel(errReplaced) // draining waits only for calls that somebody waits for
		return
	case l.betterElsewhere() && p.repeatable(c.request):
		c.cancel(ErrMoved)
		return
	case !c.suspected:
		c.suspected = true
		l.inst.prompt()
	}
	c.timer.Reset(min(cfg.Health.Timeout/4, cfg.CallTimeout-silent))
}

// betterElsewhere reports whether the link has stopped answering while a replica
// is ready. A link that drains may be replaced by its own replica's next one.
func (l *Link) betterElsewhere() bool {
	return l.unresponsive && l.pool.anotherReady(nil) ||
		l.inst.role == roleReplica && l.inst.stalled() && l.pool.anotherReady(l.inst)
}

// forsaken reports whether the caller has stopped waiting.
func (c *call) forsaken() bool {
	select {
	case <-c.gone:
		return true
	default:
		return false
	}
}

func (c *call) hear() {
	c.link.pool.mu.Lock()
	c.heard = time.Now()
	c.link.pool.mu.Unlock()
}

// Tell implements [transport.Peer].
func (c *call) Tell(note *wire.Message) {
	if note.Method == wire.MethodProgress {
		c.hear()
	}
	c.peer.Tell(note)
}

// Ask implements [transport.Peer].
func (c *call) Ask(ctx context.Context, question *wire.Message) (*wire.Message, error) {
	c.hear()
	defer c.hear()
	return c.peer.Ask(ctx, question)
}
