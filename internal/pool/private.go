package pool

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
)

// evictable is how long a client must have been idle to lose its process to a newcomer.
const evictable = time.Minute

// ErrModernOnly says that the server has no use for a legacy handshake.
var ErrModernOnly = errors.New("the server speaks only modern revisions")

// Private opens a process or an upstream session beside the replica l, with a
// client's own handshake. The client retires it when done. A server's error in
// answer to the handshake is a [*Refused].
func (l *Link) Private(ctx context.Context, hello transport.Request) (*Link, error) {
	p := l.pool
	p.mu.Lock()
	modernOnly := l.run.known.modernOnly
	p.mu.Unlock()
	if modernOnly {
		return nil, ErrModernOnly
	}
	own, err := l.sibling(ctx, roleSession, hello, func(ctx context.Context, own *Link) (Greeting, error) {
		own.SetOwner(hello.Client.Peer)
		return own.initialize(ctx, hello)
	})
	// A dual-era server need not list its legacy versions, so only a refusal tells.
	if declined(err) && l.Modern() && !l.dual() {
		refused, ok := errors.AsType[*Refused](err)
		if ok && (refused.Reply.Err().Code == mcp.CodeUnsupportedProtocolVersion || refused.Reply.Err().Code == jsonrpc.CodeMethodNotFound) {
			p.update(func() { l.run.known.modernOnly = true })
		}
		return nil, ErrModernOnly
	}
	if err == nil && own.proc != nil {
		p.keepSpare(l.run)
	}
	return own, err
}

// userLink is one user's link. Whoever has the turn may replace it.
type userLink struct {
	turn *semaphore.Weighted
	link *Link
	// users counts those who hold or await the turn. Guarded by the pool's lock.
	users int
}

func (p *Pool) forUser(ctx context.Context, req transport.Request, avoid *Link) (*Link, error) {
	p.mu.Lock()
	r := p.run
	slot := r.users[req.User]
	if slot == nil {
		slot = &userLink{turn: semaphore.NewWeighted(1)}
		r.users[req.User] = slot
	}
	if l := slot.link; l != nil && l.Live() && (l.proc != nil || l.inst.ready() || !p.anotherReady(l.inst)) {
		p.mu.Unlock()
		return l, nil
	}
	if req.Browse && p.Config().Spawn != nil {
		p.mu.Unlock()
		return p.standing(ctx, avoid)
	}
	slot.users++
	stale := slot.link
	p.mu.Unlock()
	defer p.update(func() { slot.users-- })

	near, err := p.standing(ctx, avoid)
	if err != nil || near.proc == nil && near.Modern() {
		return near, err // a modern server that is dialled holds nothing for a user
	}
	if near.run != r {
		return p.forUser(ctx, req, avoid)
	}
	if err := slot.turn.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer slot.turn.Release(1)
	if slot.link != stale {
		return slot.link, nil
	}
	own, err := near.sibling(ctx, roleUser, req, func(ctx context.Context, own *Link) (Greeting, error) {
		if near.Modern() {
			return own.discover(ctx)
		}
		return own.initialize(ctx, own.hello(req.Header))
	})
	if err != nil {
		return nil, err
	}
	if p.update(func() { slot.link = own }); stale != nil {
		stale.Retire()
	}
	return own, nil
}

// sibling opens and greets one more link to the server that l is a replica of.
func (l *Link) sibling(ctx context.Context, role string, req transport.Request, greet func(context.Context, *Link) (Greeting, error)) (own *Link, err error) {
	p, cfg := l.pool, l.pool.Config()
	limit := cfg.StartTimeout
	ctx, cancel := context.WithTimeoutCause(ctx, limit, &Unavailable{Reason: healthcheck.Unresponsive})
	defer cancel()
	defer l.Hold()()

	// A second process is tried, as the first may have been a spare that was dying.
	for range 2 {
		if l.proc != nil {
			own, err = p.spawnPrivate(ctx, l.run, role)
		} else {
			own, err = p.dial(ctx, l.run, l.inst, p.via(l), false, req.Header)
		}
		if err == nil {
			var greeting Greeting
			if greeting, err = greet(ctx, own); err == nil {
				own.admitted(greeting)
				return own, nil
			}
			own.Retire()
		}
		if _, exited := errors.AsType[exit](err); !exited {
			break
		}
	}

	failure, failed := errors.AsType[*healthcheck.Failure](err)
	switch {
	case l.inst.ctx.Err() != nil:
		return nil, ErrMoved
	case errors.Is(err, transport.ErrUnreachable):
		p.eject(l.inst, Diagnose(err))
	case failed && failure.Reason == healthcheck.Exited:
		advice := fmt.Sprintf("a process for this %s exited at start, although the standing one is healthy; "+
			"if the server holds a lock or a port, set isolation shared", role)
		cfg.Logger.Error(advice, zap.String("error", p.Redact(failure.Error())))
		p.update(func() { p.lastError = advice + ": " + p.Redact(failure.Error()) })
		return nil, &Unavailable{Reason: healthcheck.Exited, Advice: advice}
	}
	return nil, err
}

// admitted puts a client's own link into service.
func (l *Link) admitted(greeting Greeting) {
	p := l.pool
	p.update(func() {
		l.Greeting, l.lastUsed = greeting, time.Now()
		if l.proc == nil || l.ctx.Err() != nil {
			return
		}
		l.inst.link = l
		l.inst.tracker.Observe(true, &p.Config().Health)
		p.tasks.Go(func() {
			if l.inst.pause(l.ctx, p.Config().Health.Interval) {
				_, _ = p.watch(l, time.Time{}) // its client opens another when it needs one
			}
		})
	})
}

// spawnPrivate gives a client the spare process, or starts one.
func (p *Pool) spawnPrivate(ctx context.Context, r *run, role string) (spare *Link, err error) {
	var spec *Spawn
	waitErr := p.await(ctx, func() bool {
		if spec = p.Config().Spawn; r.ctx.Err() != nil {
			err = ErrMoved
			return true
		}
		if r.spare != nil && r.spare.Live() {
			spare, r.spare = r.spare, nil
			spare.inst.role = role
			return true
		}
		if p.countPrivate(r) {
			return true
		}
		if p.makeRoom(r) {
			return false
		}
		err = &Unavailable{Advice: fmt.Sprintf("all of its max_processes (%d) are in use; raise that, "+
			"or let clients share processes with isolation shared or isolation user", spec.MaxProcesses)}
		return true
	})
	if err = errors.Join(waitErr, err); err != nil || spare != nil {
		return spare, err
	}
	return p.spawnCounted(r, role, spec)
}

// countPrivate counts one more process beside the replicas, if there is room.
// The caller must then call spawnCounted.
func (p *Pool) countPrivate(r *run) bool {
	if r.ctx.Err() != nil {
		return false
	}
	if spec := p.Config().Spawn; r.private >= spec.MaxProcesses-spec.Replicas || !p.countProcess() {
		return false
	}
	r.private++
	return true
}

func (p *Pool) spawnCounted(r *run, role string, spec *Spawn) (*Link, error) {
	inst := newInstance(r, role)
	l, err := p.spawn(r, inst, spec)
	if err != nil {
		inst.stop(err)
		return nil, err
	}
	context.AfterFunc(l.ctx, func() { inst.stop(errReplaced) })
	return l, nil
}

// makeRoom reports whether a process is about to come free, and sees to it if it can.
func (p *Pool) makeRoom(r *run) bool {
	var idlest *Link
	for l := range p.links {
		if l.proc != nil && l.ctx.Err() != nil && len(l.calls) == 0 {
			return true
		}
		if !l.standing && l.idleFor() >= evictable && (idlest == nil || l.idleFor() > idlest.idleFor()) {
			idlest = l
		}
	}
	if idlest != nil && !r.sparing {
		idlest.Retire()
	}
	return idlest != nil || r.sparing
}

// keepSpare has a process started and waiting, so that the next session does
// not wait for Node or Python to boot.
func (p *Pool) keepSpare(r *run) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.sparing || r.spare != nil && r.spare.Live() || !p.countPrivate(r) {
		return
	}
	r.sparing = true
	spec := p.Config().Spawn
	go func() {
		// On a small machine, a boot would slow the first calls of the session that has just opened.
		select {
		case <-time.After(50 * time.Millisecond):
		case <-r.ctx.Done():
		}
		spare, _ := p.spawnCounted(r, roleSpare, spec) // the next session meets the error itself
		p.update(func() { r.spare, r.sparing = spare, false })
	}()
}
