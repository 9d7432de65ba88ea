package handler

import (
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/upstream"
)

// An upstream outlives the config that first names it. Provision only finds or
// creates its entry, inert. A config takes effect on Caddy's "started" event,
// and the oldest running config that names an entry rules it. So `caddy
// validate` spawns nothing, a failed reload changes nothing, and a good one
// applies when the config before it is cleaned up.
var (
	// entries and mergeEntries are keyed by name.
	entries      = caddy.NewUsagePool()
	mergeEntries = caddy.NewUsagePool()

	// closing counts removed entries whose calls and processes are still ending.
	closing sync.WaitGroup

	runningMu sync.Mutex
	// running lists the configs that have started, oldest first.
	running []*App
)

func activate(a *App) {
	runningMu.Lock()
	defer runningMu.Unlock()
	running = append(running, a)
	applyRunning()
}

func retire(a *App) {
	runningMu.Lock()
	defer runningMu.Unlock()
	running = slices.DeleteFunc(running, func(other *App) bool { return other == a })
	applyRunning()
	// Destruct never fails.
	for name := range a.merges {
		_, _ = mergeEntries.Delete(name)
	}
	for name := range a.upstreams {
		_, _ = entries.Delete(name)
	}
}

// applyRunning gives each entry the definition that now rules it.
func applyRunning() {
	ruled := map[caddy.Destructor]bool{}
	for _, a := range running {
		for _, d := range a.upstreams {
			if !ruled[d.entry] {
				ruled[d.entry] = true
				d.entry.apply(d)
			}
		}
		for _, m := range a.merges {
			if !ruled[m.entry] {
				ruled[m.entry] = true
				m.entry.apply(m)
			}
		}
	}
}

// newestApp is the app of the config that started last, or one with no upstreams.
func newestApp() *App {
	runningMu.Lock()
	defer runningMu.Unlock()
	if len(running) == 0 {
		return new(App)
	}
	return running[len(running)-1]
}

// Running returns the upstreams of the running config, by name.
func Running() map[string]*upstream.Upstream {
	upstreams := map[string]*upstream.Upstream{}
	for name, d := range newestApp().upstreams {
		upstreams[name] = d.entry.upstream
	}
	return upstreams
}

// Stop unloads the running config, and waits until its processes have ended.
func Stop() {
	_ = caddy.Stop() // it logs what goes wrong, and returns nil
	closing.Wait()
}

// claim returns the entry under name, which create makes if there is none.
func claim[T caddy.Destructor](from *caddy.UsagePool, name string, create func() T) T {
	value, _, _ := from.LoadOrNew(name, func() (caddy.Destructor, error) { return create(), nil })
	return value.(T)
}
