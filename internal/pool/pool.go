package pool

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
)

// Pool is the instances of one upstream. It outlives any one config.
type Pool struct {
	cfg      atomic.Pointer[Config]
	redactor atomic.Pointer[strings.Replacer]
	// catalog is the latest tool list, and pinned the latest that matched pin_tools.
	catalog, pinned atomic.Pointer[healthcheck.Catalog]
	// onEvent is the owner's, and so outlives Config.Observe.
	onEvent func(Event)
	tasks   sync.WaitGroup

	// mu guards what follows, and the state of every instance and link.
	mu sync.Mutex
	// changed is closed and replaced whenever a waiter may have something to see.
	changed chan struct{}
	mode    mode
	run     *run
	// links has every link that has not ended, those of earlier runs too.
	links     map[*Link]struct{}
	processes int
	turn      int
	lastUsed  time.Time

	restarts  int
	lastError string
	probes    []healthcheck.Record
	stderr    []string
}

type mode int

const (
	unstarted mode = iota
	active
	idle
	drained
	closed
)

// run is the pool's instances from one start to the next stop. Ending its
// context retires all their links, which then drain.
type run struct {
	ctx  context.Context
	stop context.CancelCauseFunc

	replicas []*instance
	// unresolved is why a dialled upstream has no replicas, once that is known.
	unresolved *healthcheck.Failure
	refresh    chan struct{}

	known knowledge
	// private counts the processes that are not replicas.
	private int
	spare   *Link
	sparing bool
	users   map[string]*userLink
}

// errReplaced is the cause when a link is retired although nothing failed.
var errReplaced = errors.New("the instance was stopped")

// New makes a pool that does nothing until Start.
func New(cfg Config, onEvent func(Event)) *Pool {
	p := &Pool{onEvent: onEvent, changed: make(chan struct{}), links: make(map[*Link]struct{}), run: newRun()}
	p.store(cfg.withDefaults())
	return p
}

func newRun() *run {
	r := &run{refresh: make(chan struct{}, 1), users: make(map[string]*userLink)}
	r.ctx, r.stop = context.WithCancelCause(context.Background())
	return r
}

// Config is the current config, with defaults filled in.
func (p *Pool) Config() *Config { return p.cfg.Load() }

// Catalog is the latest tool list, or nil.
func (p *Pool) Catalog() *healthcheck.Catalog { return p.catalog.Load() }

// Pinned is the tool list that pin_tools names, or nil if none has matched.
func (p *Pool) Pinned() *healthcheck.Catalog {
	if pinned := p.pinned.Load(); pinned != nil && pinned.Digest == p.Config().Health.Pin {
		return pinned
	}
	return nil
}

func (p *Pool) store(cfg *Config) {
	// A short value such as "1" or "true" is no secret, and would garble all text.
	const shortest = 6
	secrets := slices.Clone(cfg.Secrets)
	for _, secret := range cfg.Secrets {
		secrets = append(secrets, strings.FieldsFunc(secret, func(r rune) bool { return r == '\n' || r == '\r' })...)
	}
	slices.SortFunc(secrets, func(a, b string) int { return len(b) - len(a) })
	var pairs []string
	for _, secret := range secrets {
		if len(secret) >= shortest {
			pairs = append(pairs, secret, "[redacted]")
		}
	}
	p.redactor.Store(strings.NewReplacer(pairs...))
	if catalog := p.Catalog(); catalog != nil && catalog.Digest == cfg.Health.Pin {
		p.pinned.Store(catalog) // or clients would see no tools until the next probe
	}
	if catalog := p.Catalog(); catalog != nil && catalog.Digest == cfg.Health.Pin {
		p.pinned.Store(catalog)
	}
	p.cfg.Store(cfg)
}

// Redact blanks the upstream's secrets out of text.
func (p *Pool) Redact(text string) string { return p.redactor.Load().Replace(text) }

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

// await returns once done, which runs under the lock, is true.
func (p *Pool) await(ctx context.Context, done func() bool) error {
	for {
		p.mu.Lock()
		ok, changed := done(), p.changed
		p.mu.Unlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// update changes state under the lock, and wakes the waiters.
func (p *Pool) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.announce()
}

func (p *Pool) announce() {
	close(p.changed)
	p.changed = make(chan struct{})
}

// Emit passes an event on to whoever observes the pool.
func (p *Pool) Emit(event Event) {
	p.onEvent(event)
	if observe := p.Config().Observe; observe != nil {
		observe(event)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// keepLast appends item, and drops the oldest past limit.
func keepLast[T any](items []T, item T, limit int) []T {
	return append(items[max(0, len(items)-limit+1):], item)
}
