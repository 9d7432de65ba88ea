groups:
  - name: mcp-gateway
    rules:
      - alert: MCPUpstreamDown
        expr: caddy_mcp_upstream_up == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.upstream }} cannot serve; `caddy mcp-upstream status` says why"

      - alert: MCPReplicaDown
        expr: caddy_mcp_upstream_healthy == 0 and ignoring (replica) caddy_mcp_upstream_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.upstream }} is ejected"

      - alert: MCPUpstreamRestarting
        expr: increase(caddy_mcp_upstream_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} keeps restarting"

      - alert: MCPCallsFailing
        expr: |
          sum by (upstream) (rate(caddy_mcp_upstream_calls_total{outcome=~"unavailable|timeout"}[5m]))
            / sum by (upstream) (rate(caddy_mcp_upstream_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the calls to {{ $labels.upstream }} get no answer"

      - alert: MCPToolsChanged
        expr: increase(caddy_mcp_upstream_tools_changes_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "The tools of {{ $labels.upstream }} changed; the log lists how"
