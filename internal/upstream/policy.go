package upstream

import (
	"bytes"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/tidwall/gjson"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/pool"
	"github.com/caddymcpupstream/caddy-mcp-upstream/internal/wire"
)

// CheckGlob reports what is wrong with a pattern for tool names, if anything.
func CheckGlob(pattern string) error {
	if _, err := path.Match(pattern, ""); err != nil {
		return fmt.Errorf("%q is not a glob; use *, ? and [...], with \\ before a literal one", pattern)
	}
	return nil
}

func matches(pattern, name string) bool {
	// In a tool's name a slash is a character like any other.
	matched, _ := path.Match(strings.ReplaceAll(pattern, "/", "\x00"), strings.ReplaceAll(name, "/", "\x00"))
	return matched
}

func (c *Config) allows(tool string) bool {
	// Some servers find a tool whatever its case, and whatever space is around it.
	denied := slices.ContainsFunc(c.DenyTools, func(glob string) bool {
		return matches(strings.ToLower(glob), strings.ToLower(strings.TrimSpace(tool)))
	})
	return !denied && (len(c.AllowTools) == 0 || slices.ContainsFunc(c.AllowTools, func(glob string) bool { return matches(glob, tool) }))
}

func (c *Config) restrictsTools() bool {
	return len(c.AllowTools) > 0 || len(c.DenyTools) > 0 || c.Health.Pin != ""
}

// HasTool reports whether the last probe found the named tool.
func (u *Upstream) HasTool(name string) bool { return u.Catalog().Tool(name) != nil }

// checkTool refuses a call to a tool that clients are not shown.
func (u *Upstream) checkTool(req *wire.Message) error {
	if cfg := u.cfg.Load(); req.Method == wire.MethodCallTool && cfg.restrictsTools() && (req.Name == "" || !cfg.allows(req.Name)) {
		return unknownTool(req)
	}
	return nil
}

// checkPin refuses a call to a tool that is not pinned. It comes after the wait
// for a link, as only a probe tells which tools those are.
func (u *Upstream) checkPin(req *wire.Message) error {
	if req.Method != wire.MethodCallTool || u.Config().Health.Pin == "" {
		return nil
	}
	switch pinned := u.Pinned(); {
	case pinned == nil:
		return &pool.Unavailable{Reason: healthcheck.ToolsChanged}
	case pinned.Tool(req.Name) == nil:
		return unknownTool(req)
	}
	return nil
}

func unknownTool(req *wire.Message) error {
	return wire.Errorf(jsonrpc.CodeInvalidParams, "unknown tool %.200q", req.Name)
}

// filterTools uses up reply. It takes from a page of tools those that policy hides, and under
// pin_tools any whose definition is not the pinned one.
func (u *Upstream) filterTools(req, reply *wire.Message) *wire.Message {
	cfg := u.cfg.Load()
	if req.Method != wire.MethodListTools || !cfg.restrictsTools() || !bytes.HasPrefix(reply.Result(), []byte("{")) {
		return reply
	}
	defer reply.Recycle()
	pinned, drifted := u.Pinned(), false
	reply = reply.Filter(wire.Tools.Items, func(tool gjson.Result) bool {
		name := tool.Get("name").Str
		if cfg.Health.Pin != "" && !pinned.Defines(name, tool.Raw) {
			drifted = true
			return false
		}
		return cfg.allows(name)
	})
	if drifted {
		u.Suspect()
	}
	return reply
}
