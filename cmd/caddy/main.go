// Command caddy is Caddy with its standard modules and this one.
package main

import (
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddymcpupstream/caddy-mcp-upstream"
)

func main() {
	caddycmd.Main()
}
