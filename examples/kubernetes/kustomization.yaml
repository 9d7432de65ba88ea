# Build and push the image of ../docker/Dockerfile, name it below, and then:
#
#   kubectl create secret generic mcp-gateway --from-literal=MCP_KEY="$MCP_KEY"
#   kubectl apply -k examples/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml]
images:
  - name: mcp-gateway
    newName: registry.example.com/mcp-gateway
configMapGenerator:
  - name: mcp-gateway
    files: [Caddyfile]
