package pool

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
)

// The roles of an instance.
const (
	roleReplica = "replica"
	roleSession = "session"
	roleUser    = "user"
	roleSpare   = "spare"
)

// instance is something with a health of its own: a replica, through all its
// restarts, or a process that belongs to one client.
type instance struct {
	index  int
	target Target
	ctx    context.Context
	stop   context.CancelCauseFunc
	prod   chan struct{}
	// excused says that the last probe got a 401 which it had to expect.
	excused atomic.Bool

	// Guarded by the pool's lock.
	role    string
	link    *Link
	tracker healthcheck.Tracker
	// failure is why it is not admitted. down says that it is not worth waiting
	// for, and restarting that its last process served and the next is on its way.
	failure          *healthcheck.Failure
	down, restarting bool
	since, checked   time.Time
	lastProbe        *healthcheck.Record
	catalog          *healthcheck.Catalog
	inFlight         int
}

func newInstance(r *run, role string) *instance {
	inst := &instance{role: role, prod: make(chan struct{}, 1)}
	inst.ctx, inst.stop = context.WithCancelCause(r.ctx)
	return inst
}

func (inst *instance) ready() bool {
	return inst.tracker.Admitted() && inst.link != nil && inst.link.Live()
}

// stalled reports whether the instance was ejected for not answering.
func (inst *instance) stalled() bool {
	return !inst.tracker.Admitted() && inst.failure != nil && !inst.failure.Reason.Answered()
}

// prompt brings the next probe, or the next start, forward to now.
func (inst *instance) prompt() { signal(inst.prod) }

// pause waits for d or a prompt, and reports false if ctx ends first.
func (inst *instance) pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-inst.prod:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// eject takes a dialled replica out on the evidence of a call.
func (p *Pool) eject(inst *instance, failure *healthcheck.Failure) {
	p.judge(inst, failure, func() {
		inst.tracker.Eject()
		inst.down = true
	})
	inst.prompt()
}

// judge runs change, which may admit or eject inst, and reports what it did.
func (p *Pool) judge(inst *instance, failure *healthcheck.Failure, change func()) {
	var kind EventKind
	var role string
	p.update(func() {
		was, wasFailure := inst.tracker.Admitted(), inst.failure
		change()
		role = inst.role
		switch admitted := inst.tracker.Admitted(); {
		case admitted && !was:
			kind, inst.since = Healthy, time.Now()
			inst.failure, inst.down, inst.restarting = nil, false, false
		case !admitted && failure != nil:
			inst.failure, inst.restarting = failure, false
			if role == roleReplica {
				p.lastError = p.Redact(failure.Error())
			}
			if was || wasFailure == nil || wasFailure.Reason != failure.Reason {
				kind = Unhealthy
			}
		}
	})

	event := Event{Kind: kind, Instance: inst.index}
	logger := p.Config().Logger
	switch {
	case kind == Unhealthy:
		event.Reason = failure.Reason
		logger.Warn("instance ejected", zap.String("role", role), zap.Int("instance", inst.index),
			zap.String("reason", string(failure.Reason)), zap.String("error", p.Redact(failure.Error())))
	case kind == Healthy && role == roleReplica:
		logger.Info("instance ready", zap.Int("instance", inst.index))
	}
	if kind != "" && role == roleReplica {
		p.Emit(event)
	}
}

// Diagnose finds the reason for a failed start, probe or call.
func Diagnose(err error) *healthcheck.Failure {
	reason := healthcheck.BadResponse
	status, hasStatus := errors.AsType[*transport.StatusError](err)
	if failure, ok := errors.AsType[*healthcheck.Failure](err); ok {
		return failure
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, transport.ErrUnreachable):
		reason = healthcheck.Unresponsive
	case hasStatus && (status.Code == http.StatusUnauthorized || status.Code == http.StatusForbidden):
		reason, err = healthcheck.AuthRequired, fmt.Errorf("%w; give credentials with header_up, or use auth upstream", status)
	case errors.Is(err, transport.ErrLost), errors.Is(err, transport.ErrNotSent), errors.Is(err, ErrMoved):
		reason = healthcheck.Unreachable
	case hasStatus && status.Code < http.StatusInternalServerError:
		err = fmt.Errorf("%w; check that the URL is the server's MCP endpoint", status)
	}
	return &healthcheck.Failure{Reason: reason, Err: err}
}
