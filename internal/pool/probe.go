package pool

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// probe runs every check on a link.
func (p *Pool) probe(l *Link, cfg *Config, limit time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(l.ctx, limit, timeout("no answer to a probe within health_timeout", cfg.Health.Timeout))
	defer cancel()
	err := p.probeMCP(ctx, l, cfg)
	excused := p.excuses(err)
	if l.inst.excused.Store(excused); excused {
		if err = nil; len(cfg.Health.Tools) > 0 || cfg.Health.CallTool != "" || cfg.Health.Pin != "" {
			err = healthcheck.Failf(healthcheck.AuthRequired, "the server answers probes with HTTP 401, "+
				"so health_tools, health_call and pin_tools cannot be checked; give probes credentials with header_up, or drop those options")
		}
	}
	if err != nil || !l.standing || cfg.HealthURI == "" {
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

func (p *Pool) probeMCP(ctx context.Context, l *Link, cfg *Config) error {
	if l.Guarded() {
		// All that such a server can tell us is that it is there.
		_, err := l.greetHTTP(ctx)
		if err == nil {
			l.Retire() // it no longer wants credentials, so greet it properly
		} else if declined(err) && p.via(l) == SSE {
			return nil
		}
		return err
	}
	server := healthcheck.Subject{Capabilities: l.Capabilities, Ping: l.ping(), Known: p.Catalog()}
	listing := &Listing{doubts: l.doubts.Load()}
	server.Call = func(ctx context.Context, method, params string) (*wire.Message, error) {
		reply, err := l.conn.Call(ctx, l.mirror(l.Own(method, params)))
		if err == nil && listing.FirstPage == 0 {
			listing.FirstPage = reply.ResultHash()
		}
		return reply, err
	}
	if !l.standing {
		// A client's own process need only answer: its tools may depend on the client.
		_, err := healthcheck.Probe(ctx, server, &healthcheck.Config{})
		return err
	}
	catalog, err := healthcheck.Probe(ctx, server, &cfg.Health)
	listing.Catalog = catalog
	l.keep(listing) // before clients are told of a change
	if catalog != nil {
		p.learn(l, catalog, cfg)
	}
	return err
}

func (p *Pool) via(l *Link) Transport {
	p.mu.Lock()
	defer p.mu.Unlock()
	return l.run.known.via
}

// learn takes note of a replica's tools. Replicas that differ from each other,
// as in a rolling upgrade, are announced once and not at every probe.
func (p *Pool) learn(l *Link, catalog *healthcheck.Catalog, cfg *Config) {
	inst := l.inst
	if catalog.Digest == cfg.Health.Pin {
		p.pinned.Store(catalog)
	}
	p.mu.Lock()
	old := p.Catalog()
	news := inst.catalog == nil || inst.catalog.Digest != catalog.Digest
	inst.catalog = catalog
	if news || !slices.ContainsFunc(l.run.replicas, func(r *instance) bool { return r.catalog != nil && r.catalog.Digest == old.Digest }) {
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
