package pool

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
)

const (
	keptProbes  = 30
	minProbeGap = 20 * time.Millisecond
)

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
		if err != nil {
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

		delay := nextProbe(cfg.Health.Interval, failure, undecided, retries)
		// Some servers announce a change, and so prompt a probe, at every list.
		select {
		case <-time.After(min(delay, minProbeGap)):
		case <-l.ctx.Done():
		}
		if !inst.pause(l.ctx, delay-minProbeGap) {
			return served, context.Cause(l.ctx)
		}
	}
}

// nextProbe is the wait after a probe.
func nextProbe(interval time.Duration, failure *healthcheck.Failure, undecided bool, retries backoff.BackOff) time.Duration {
	// Jitter only shortens the wait, so that the interval is a bound.
	interval -= rand.N(interval/5 + 1)
	switch {
	case failure == nil:
		retries.Reset()
		return interval
	case undecided, failure.Reason == healthcheck.Unresponsive:
		return 0
	case failure.Reason.Answered():
		return min(interval, retries.NextBackOff())
	}
	return min(interval, retries.NextBackOff(), maxDialDelay)
}
