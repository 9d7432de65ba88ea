package pool

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"go.uber.org/zap"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/transport"
)

const (
	// steady is how long an instance must serve for its backoff to start over.
	steady = 10 * time.Second
	// The longest waits before the next attempt: after a process that did serve,
	// after one that never did, and for a server that is dialled.
	maxRestartDelay = time.Second
	maxStartDelay   = 30 * time.Second
	maxDialDelay    = 5 * time.Second
	// bootShare is how long one start keeps others waiting. A longer one is
	// likely to be downloading, not computing.
	bootShare = 2 * time.Second
)

// booting bounds how many replicas of all upstreams start at once.
var booting = make(chan struct{}, 4*runtime.GOMAXPROCS(0))

// setTargets makes the replicas those of targets, and keeps the ones that stay.
func (p *Pool) setTargets(r *run, targets []Target) {
	var kept []*instance
	var added []int
	for i, target := range targets {
		j := slices.IndexFunc(r.replicas, func(inst *instance) bool { return inst.target.URL == target.URL })
		if j < 0 {
			kept, added = append(kept, nil), append(added, i)
			continue
		}
		kept, r.replicas = append(kept, r.replicas[j]), slices.Delete(r.replicas, j, j+1)
	}
	if len(added) == 0 && len(r.replicas) == 0 {
		r.replicas = kept
		return
	}
	for _, removed := range r.replicas {
		removed.stop(errReplaced)
	}
	for _, i := range added {
		inst := newInstance(r, roleReplica)
		inst.target = targets[i]
		for slices.ContainsFunc(kept, func(other *instance) bool { return other != nil && other.index == inst.index }) {
			inst.index++
		}
		kept[i] = inst
		p.tasks.Go(func() { p.supervise(r, inst) })
	}
	r.replicas = kept
	p.announce()
}

// resolve keeps a dialled upstream's replicas in step with its targets.
func (p *Pool) resolve(r *run) {
	for {
		cfg := p.Config()
		if r.ctx.Err() != nil || cfg.Dial == nil {
			return
		}
		ctx, cancel := context.WithTimeout(r.ctx, cfg.Health.Timeout)
		targets, err := cfg.Dial.Targets(ctx)
		cancel()
		if err == nil && len(targets) == 0 {
			err = errors.New("the name has no records")
		}
		p.update(func() {
			switch {
			case r.ctx.Err() != nil || p.Config() != cfg:
			case err == nil:
				r.unresolved = nil
				p.setTargets(r, targets)
			case len(r.replicas) == 0: // otherwise probes are the better judge of those we have
				r.unresolved = healthcheck.Failf(healthcheck.Unreachable, "cannot find replicas: %w", err)
				p.lastError = p.Redact(r.unresolved.Error())
			}
		})
		var again <-chan time.Time
		if cfg.Dial.Dynamic {
			again = time.After(time.Second)
		}
		select {
		case <-again:
		case <-r.refresh:
		case <-r.ctx.Done():
		}
	}
}

func newBackoff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval: 100 * time.Millisecond, MaxInterval: maxStartDelay, Multiplier: 2, RandomizationFactor: 0.2,
	}
}

// supervise keeps one replica up until it is removed.
func (p *Pool) supervise(r *run, inst *instance) {
	delays, failedBefore := newBackoff(), false
	for {
		began := time.Now()
		served, err := p.live(r, inst)
		if inst.ctx.Err() != nil {
			return
		}
		cfg := p.Config()
		if served && time.Since(began) > steady {
			delays, failedBefore = newBackoff(), false
		}

		var delay time.Duration
		if !errors.Is(err, errReplaced) || !served {
			if failedBefore {
				delay = delays.NextBackOff()
			}
			failedBefore = true
			if served {
				delay = min(delay, maxRestartDelay)
			} else if cfg.Dial != nil {
				delay = min(delay, maxDialDelay, cfg.Health.Interval)
			}
		}
		// A dialled server that has only dropped our session has not failed.
		if !errors.Is(err, errReplaced) && (cfg.Spawn != nil || !served || !errors.Is(err, transport.ErrSessionGone)) {
			p.judge(inst, Diagnose(err), func() {
				inst.tracker.Eject()
				inst.down = !served || cfg.Dial != nil
				if !served {
					inst.checked = time.Now()
				}
			})
		}
		if !inst.pause(inst.ctx, delay) {
			return
		}
		if cfg.Spawn != nil {
			p.update(func() {
				p.restarts++
				inst.tracker, inst.down, inst.restarting = healthcheck.Tracker{}, false, served
			})
			cfg.Logger.Info("restarting", zap.Int("instance", inst.index))
			event := Event{Kind: Restarted, Instance: inst.index}
			if !errors.Is(err, errReplaced) {
				event.Reason = Diagnose(err).Reason
			}
			p.Emit(event)
		}
	}
}

// live is one life of a replica: one process, or one upstream session. It says
// whether the replica served in it, and why it ended.
func (p *Pool) live(r *run, inst *instance) (served bool, err error) {
	cfg := p.Config()
	if inst.ctx.Err() != nil {
		return false, errReplaced
	}
	var l *Link
	var via Transport
	var deadline time.Time
	if cfg.Dial != nil {
		ctx, cancel := context.WithTimeoutCause(inst.ctx, cfg.Health.Timeout, timeout("no answer within health_timeout", cfg.Health.Timeout))
		l, via, err = p.connect(ctx, r, inst, cfg.Dial)
		cancel()
	} else {
		l, deadline, err = p.boot(r, inst, cfg)
	}
	if err != nil {
		return false, err
	}
	p.update(func() {
		inst.link = l
		r.known.modernOnly = r.known.modernOnly && l.Modern() && !l.dual()
		r.known.greeting, r.known.era, r.known.via = l.Greeting, l.era(), via
	})
	defer p.update(func() { inst.link = nil })
	return p.watch(l, deadline)
}

// boot starts and greets a replica's process, which must pass a probe by deadline.
func (p *Pool) boot(r *run, inst *instance, cfg *Config) (l *Link, deadline time.Time, err error) {
	select {
	case booting <- struct{}{}:
	case <-inst.ctx.Done():
		return nil, deadline, errReplaced
	}
	booted := sync.OnceFunc(func() { <-booting })
	defer booted()
	defer time.AfterFunc(bootShare, booted).Stop()

	var era detection
	for err = errAgain; errors.Is(err, errAgain); {
		if err = p.await(inst.ctx, func() bool {
			if era.version == "" {
				era.version = r.known.greeting.Version
			}
			return inst.ctx.Err() == nil && p.countProcess()
		}); err != nil {
			break
		}
		if l, err = p.spawn(r, inst, cfg.Spawn); err != nil {
			break
		}
		deadline = time.Now().Add(cfg.StartTimeout)
		ctx, cancel := context.WithDeadlineCause(inst.ctx, deadline, timeout("not ready within start_timeout", cfg.StartTimeout))
		if l.Greeting, err = era.greet(ctx, l); err != nil {
			l.Retire()
		}
		cancel()
	}
	if errors.Is(err, context.DeadlineExceeded) {
		p.update(func() { r.known.greeting = Greeting{} }) // the era may have changed
	}
	return l, deadline, err
}

// countProcess counts one more process, if there is room for it.
func (p *Pool) countProcess() bool {
	cfg := p.Config()
	if cfg.Spawn == nil {
		return false
	}
	limit := cfg.Spawn.MaxProcesses
	if cfg.Isolation == Shared && cfg.Spawn.Replicas == 1 {
		limit = 1 // the server may hold a lock or a port
	}
	if p.processes >= limit {
		return false
	}
	p.processes++
	return true
}

// timeout is a cause for a deadline that names the option behind it.
func timeout(what string, limit time.Duration) error {
	return &healthcheck.Failure{Reason: healthcheck.Unresponsive, Err: deadlineError(fmt.Sprintf("%s (%s)", what, limit))}
}

type deadlineError string

func (e deadlineError) Error() string { return string(e) }
func (deadlineError) Unwrap() error   { return context.DeadlineExceeded }
