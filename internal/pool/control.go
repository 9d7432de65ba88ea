package pool

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
)

// Start begins to spawn or dial.
func (p *Pool) Start() { p.shift(active, unstarted) }

// Resume undoes Drain.
func (p *Pool) Resume() { p.shift(active, drained) }

// Drain refuses new calls, and waits until those that run have ended and
// every instance has stopped.
func (p *Pool) Drain(ctx context.Context) error {
	p.shift(drained, unstarted, active, idle)
	return p.await(ctx, func() bool { return p.empty() || p.mode != drained })
}

// Close is Drain for good.
func (p *Pool) Close() {
	p.shift(closed, unstarted, active, idle, drained)
	p.tasks.Wait()
	_ = p.await(context.Background(), p.empty) // only its context makes it fail
}

func (p *Pool) empty() bool {
	return len(p.links) == 0 && p.processes == 0
}

// shift changes the mode, if it is one of from.
func (p *Pool) shift(to mode, from ...mode) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.Contains(from, p.mode) {
		p.enter(to)
	}
}

// enter ends the current run and, in active mode, begins the next.
func (p *Pool) enter(m mode) {
	p.run.stop(errReplaced)
	known := p.run.known
	p.mode, p.run, p.lastUsed = m, newRun(), time.Now()
	p.run.known = known
	if r, cfg := p.run, p.Config(); m == active && cfg.Invalid == nil {
		p.tasks.Go(func() { p.tend(r) })
		if cfg.Dial != nil {
			p.tasks.Go(func() { p.resolve(r) })
		} else {
			p.setTargets(r, make([]Target, cfg.Spawn.Replicas))
		}
	}
	p.announce()
}

// Configure applies a new config, and replaces only what it has to.
func (p *Pool) Configure(next Config) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old, cfg := p.Config(), next.withDefaults()
	replace := !cfg.sameInstances(old)
	if replace {
		p.run.stop(errReplaced) // first, so that no old instance reads the new config
	}
	p.store(cfg)
	switch {
	case replace:
		p.run.known, p.lastError = knowledge{}, ""
		if p.mode == active || p.mode == idle {
			p.enter(active)
		}
	case p.mode == idle && cfg.Spawn.IdleStop == 0:
		p.enter(active)
	case p.mode == active && cfg.Spawn != nil:
		p.setTargets(p.run, make([]Target, cfg.Spawn.Replicas))
	}
	signal(p.run.refresh)
	for link := range p.links {
		link.inst.prompt() // the checks may be new
	}
}

func (c *Config) sameInstances(old *Config) bool {
	if c.Identity != old.Identity || c.Isolation != old.Isolation || c.MaxMessage != old.MaxMessage {
		return false
	}
	if c.Spawn != nil && old.Spawn != nil {
		return c.Spawn.ForwardRoots == old.Spawn.ForwardRoots
	}
	return c.Dial != nil && old.Dial != nil && c.Dial.Transport == old.Dial.Transport && c.Dial.ClientAuth == old.Dial.ClientAuth
}

// Restart replaces every link, the replicas one at a time.
func (p *Pool) Restart(ctx context.Context) error {
	if err := p.wake(); err != nil {
		return err
	}
	p.mu.Lock()
	replicas := slices.Clone(p.run.replicas)
	for link := range p.links {
		if !link.standing {
			link.retire(errReplaced)
		}
	}
	p.mu.Unlock()

	for _, inst := range replicas {
		began := time.Now()
		p.mu.Lock()
		if inst.link != nil {
			inst.link.retire(errReplaced)
		} else {
			inst.prompt()
		}
		p.mu.Unlock()
		if err := p.awaitChecked(ctx, inst, began); err != nil {
			return err
		}
	}
	return nil
}

// Check probes every replica now, and waits for the results.
func (p *Pool) Check(ctx context.Context) error {
	began := time.Now()
	if err := p.wake(); err != nil {
		return err
	}
	var replicas []*instance
	err := p.await(ctx, func() bool {
		replicas = slices.Clone(p.run.replicas)
		for _, inst := range replicas {
			inst.prompt()
		}
		return len(replicas) > 0 || p.outage() != nil
	})
	for _, inst := range replicas {
		err = errors.Join(err, p.awaitChecked(ctx, inst, began))
	}
	return err
}

// Suspect prompts a probe of every replica, and does not wait.
func (p *Pool) Suspect() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, inst := range p.run.replicas {
		inst.prompt()
	}
}

func (p *Pool) awaitChecked(ctx context.Context, inst *instance, since time.Time) error {
	return p.await(ctx, func() bool { return !inst.checked.Before(since) || inst.ctx.Err() != nil })
}

// wake starts an idle pool, and refuses a drained one.
func (p *Pool) wake() error {
	p.shift(active, idle)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mode >= drained {
		return &Unavailable{Reason: healthcheck.Drained}
	}
	return nil
}
