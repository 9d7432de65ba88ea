package pool

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

const (
	keptProbes  = 30
	minProbeGap = 20 * time.Millisecond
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
	digest           string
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

// watch probes a link until it ends or must be replaced. The first probe may
// take until firstBy, if that is set.
func (p *Pool) watch(l *Link, firstBy time.Time) (served bool, err error) {
	inst, retries := l.inst, newBackoff()
	for {
		cfg := p.Config()
		limit := cfg.Health.Timeout
		if !served {
			limit = max(limit, time.Until(firstBy))
		}
		p.mu.Lock()
		awaited := l.awaited()
		p.mu.Unlock()

		began := time.Now()
		err := p.probe(l, cfg, limit)
		if !l.Live() {
			<-l.ctx.Done()
			return served, context.Cause(l.ctx)
		}
		var failure *healthcheck.Failure
		if err != nil && !p.excuses(err) {
			failure = Diagnose(err)
		}
		p.record(inst, began, failure)

		var admitted, undecided, replace bool
		p.judge(inst, failure, func() {
			inst.tracker.Observe(failure == nil, &cfg.Health)
			admitted, undecided, inst.checked = inst.tracker.Admitted(), inst.tracker.Undecided(), began
			switch {
			case admitted || failure == nil:
			case failure.Reason.Answered():
				inst.down = true
			case l.proc != nil:
				// Ejecting is not killing: a long call may be all that keeps it from answering.
				replace = !awaited && !l.awaited()
				l.hung, inst.down = replace, false
			default:
				// A dialled server cannot be restarted, but it may have changed its era.
				replace = failure.Reason == healthcheck.BadResponse
				inst.down = failure.Reason != healthcheck.Unresponsive || inst.inFlight == 0
			}
		})
		if served = served || admitted; replace {
			l.retire(failure)
			return served, failure
		}

		// Jitter only shortens the wait, so that the interval is a bound.
		delay := cfg.Health.Interval - rand.N(cfg.Health.Interval/5+1)
		switch {
		case failure == nil:
			retries.Reset()
		case undecided:
			delay = 0
		case failure.Reason.Answered():
			delay = min(delay, retries.NextBackOff())
		case failure.Reason == healthcheck.Unresponsive:
			delay = 0
		default:
			delay = min(delay, retries.NextBackOff(), maxDialDelay)
		}
		if failure == nil && admitted && !undecided {
			// Some servers announce a change, and so prompt a probe, at every list.
			select {
			case <-time.After(min(delay, minProbeGap)):
				delay -= minProbeGap
			case <-l.ctx.Done():
			}
		}
		if !inst.pause(l.ctx, delay) {
			return served, context.Cause(l.ctx)
		}
	}
}

func (p *Pool) probe(l *Link, cfg *Config, limit time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(l.ctx, limit, timeout("no answer to a probe within health_timeout", cfg.Health.Timeout))
	defer cancel()
	if l.Version == "" {
		// All that a server which wants credentials can tell us is that it is there.
		_, err := l.initialize(ctx, l.hello(nil))
		if err == nil || declined(err) && p.via(l) != SSE {
			l.Retire() // it no longer does, so greet it properly
		}
		if declined(err) {
			return nil
		}
		return err
	}

	server := healthcheck.Subject{Capabilities: l.Capabilities, Ping: l.ping(), Known: p.Catalog()}
	server.Call = func(ctx context.Context, method, params string) (*wire.Message, error) {
		return l.conn.Call(ctx, l.mirror(l.Own(method, params)))
	}
	if !l.standing {
		// A client's own process need only answer: its tools may depend on the client.
		_, err := healthcheck.Probe(ctx, server, &healthcheck.Config{})
		return err
	}
	catalog, err := healthcheck.Probe(ctx, server, &cfg.Health)
	if catalog != nil {
		p.learn(l.inst, catalog, cfg)
	}
	if err != nil || cfg.HealthURI == "" {
		return err
	}
	endpoint, err := p.endpoint(l.inst)
	if err != nil {
		return err
	}
	if status, err := endpoint.Get(ctx, cfg.HealthURI); err != nil {
		return healthcheck.Failf(healthcheck.CheckFailed, "health_uri: %w", err)
	} else if status/100 != 2 {
		return healthcheck.Failf(healthcheck.CheckFailed, "health_uri answered HTTP %d", status)
	}
	return nil
}

func (p *Pool) via(l *Link) Transport {
	p.mu.Lock()
	defer p.mu.Unlock()
	return l.run.known.via
}

// learn takes note of a replica's tools. Replicas that differ from each other,
// as in a rolling upgrade, are announced once and not at every probe.
func (p *Pool) learn(inst *instance, catalog *healthcheck.Catalog, cfg *Config) {
	if catalog.Digest == cfg.Health.Pin {
		p.pinned.Store(catalog)
	}
	p.mu.Lock()
	old := p.Catalog()
	if inst.digest != catalog.Digest {
		inst.digest = catalog.Digest
		p.catalog.Store(catalog)
	}
	changed := old != nil && old.Digest != p.Catalog().Digest
	p.mu.Unlock()
	if changed {
		change := catalog.Since(old)
		cfg.Logger.Warn("tools changed", zap.Strings("added", change.Added), zap.Strings("removed", change.Removed),
			zap.Strings("altered", change.Altered), zap.String("digest", change.Digest))
		p.Emit(Event{Kind: ToolsChanged, Instance: inst.index, Change: change})
	}
}

func (p *Pool) record(inst *instance, began time.Time, failure *healthcheck.Failure) {
	latency := time.Since(began)
	record := healthcheck.Record{At: began, OK: failure == nil, LatencyMS: float64(latency.Microseconds()) / 1000}
	if failure != nil {
		record.Reason, record.Error = failure.Reason, p.Redact(failure.Error())
	}
	p.mu.Lock()
	inst.lastProbe = &record
	standing := inst.role == roleReplica
	if standing {
		p.probes = keepLast(p.probes, record, keptProbes)
	}
	p.mu.Unlock()
	if standing {
		p.Emit(Event{Kind: Probed, Instance: inst.index, Reason: record.Reason, Latency: latency})
	}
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
