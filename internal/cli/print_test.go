package cli

import (
	"strings"
	"testing"

	"github.com/caddymcpupstream/caddy-mcp-upstream/healthcheck"
)

func TestTableAlignsWithAndWithoutColour(t *testing.T) {
	servers := []server{
		{Name: "検索サーバ", Status: healthcheck.Running, Ready: 1, Total: 1, Tools: 12},
		{Name: "b", Status: healthcheck.Failed, Reason: healthcheck.Exited},
	}
	columns := []column{nameColumn, stateColumn, toolsColumn}
	const want = "" +
		"NAME        STATUS          TOOLS\n" +
		"検索サーバ  running         12\n" +
		"b           error (exited)  -\n"
	if got := table(servers, columns, false); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
	coloured := table(servers, columns, true)
	if !strings.Contains(coloured, "\x1b[31merror (exited)\x1b[0m") || colourCode.ReplaceAllString(coloured, "") != want {
		t.Errorf("got %q", coloured)
	}
}

func TestAServersTextCannotSteerTheTerminal(t *testing.T) {
	got := trouble(server{Name: "a", Command: "x", LastError: "bad\x1b[2J", Stderr: []string{"\x1b[31mred\x1b[0m\rover\u009b1A\u202e"}})
	if want := "a: x\n  bad [2J\n  stderr | red over 1A \n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// Running this config would ask a certificate authority.
func TestDomainMeansHTTPS(t *testing.T) {
	s := &site{source: source{command: []string{"x"}}, domain: "mcp.example.com", key: "s3cret", admin: adminOff}
	config, err := s.config()
	if err != nil {
		t.Fatal(err)
	}
	app := string(config.AppsRaw["http"])
	if !strings.Contains(app, `"listen":[":443"]`) || strings.Count(app, `"host":["mcp.example.com"]`) != 3 || strings.Contains(app, "automatic_https") {
		t.Errorf("got %s", app)
	}
	if got := s.welcome(); !strings.Contains(got, `"url": "https://mcp.example.com/mcp", "headers"`) || strings.Contains(got, "s3cret") {
		t.Errorf("got %s", got)
	}
}
