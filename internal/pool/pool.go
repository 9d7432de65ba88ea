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
	// Longest first, so that a secret that holds another is blanked whole.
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
	p.cfg.Store(cfg)
}

// Redact blanks the upstream's secrets out of text.
func (p *Pool) Redact(text string) string { return p.redactor.Load().Replace(text) }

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
