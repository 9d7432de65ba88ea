package handler

import (
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/pool"
)

// Health reports the health of upstreams: 200 when healthy or degraded, 503
// when not. It reads stored state and sends no probe. `?server=<name>` narrows
// it to one upstream, and a browser gets a status page.
type Health struct {
	// The upstreams to report. Default: all.
	Names []string `json:"names,omitempty"`

	// Add probe latency, restarts, tool count and protocol version. Commands,
	// URLs and error text are never shown.
	Verbose bool `json:"verbose,omitempty"`

	app *App
	// listed is lazy, since later handlers may define more upstreams.
	listed func() []string
}

// CaddyModule returns the Caddy module information.
func (*Health) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.mcp_health", New: func() caddy.Module { return new(Health) }}
}

// Provision finds the app.
func (h *Health) Provision(ctx caddy.Context) (err error) {
	if h.app, err = appOf(ctx); err != nil {
		return err
	}
	h.app.watched = append(h.app.watched, h.Names...)
	h.listed = sync.OnceValue(func() []string {
		if len(h.Names) == 0 {
			return h.app.names()
		}
		return slices.Compact(slices.Sorted(slices.Values(h.Names)))
	})
	return nil
}

func (h *Health) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Add("Vary", "Accept")
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		return writeJSON(w, http.StatusMethodNotAllowed, problem{"use GET or HEAD"})
	}
	names := h.listed()
	if query := r.URL.Query(); query.Has("server") {
		if !slices.Contains(names, query.Get("server")) {
			return writeJSON(w, http.StatusNotFound, problem{"no server of that name is listed here"})
		}
		names = []string{query.Get("server")}
	}
	if strings.Contains(r.Header.Get("Accept"), "text/html") {
		return writePage(w, h.app.statuses(names, pool.Instances|pool.Probes), h.Verbose)
	}
	report, code := aggregate(h.app.statuses(names, pool.Brief), h.Verbose)
	return writeJSON(w, code, report)
}

type problem struct {
	Error string `json:"error"`
}

// aggregate returns the report and its HTTP status.
func aggregate(servers []healthcheck.Server, verbose bool) (healthcheck.Report, int) {
	report := healthcheck.Aggregate(servers, verbose)
	report.GatewayVersion = Version
	if report.Status == healthcheck.Unhealthy {
		return report, http.StatusServiceUnavailable
	}
	return report, http.StatusOK
}

func writeJSON(w http.ResponseWriter, code int, value any) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	writeBody(w, code, "application/json", append(body, '\n'))
	return nil
}

func writeBody(w http.ResponseWriter, code int, contentType string, body []byte) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_, _ = w.Write(body) // a client that has gone cannot be told
}

var (
	_ caddy.Provisioner           = (*Health)(nil)
	_ caddyhttp.MiddlewareHandler = (*Health)(nil)
)
