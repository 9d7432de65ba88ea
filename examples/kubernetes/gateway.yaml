apiVersion: apps/v1
kind: Deployment
metadata:
  name: mcp-gateway
spec:
  replicas: 3
  selector:
    matchLabels: {app: mcp-gateway}
  template:
    metadata:
      labels: {app: mcp-gateway}
    spec:
      # Caddy finishes running calls before it exits.
      terminationGracePeriodSeconds: 120
      # The pause container then reaps orphans, as `docker run --init` does.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: caddy
          image: mcp-gateway
          envFrom:
            - secretRef: {name: mcp-gateway}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9180}
          # A pod whose server is down gets no traffic...
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
          # ...but is not restarted for it: Caddy restarts the server.
          livenessProbe:
            httpGet: {path: /livez, port: http}
          volumeMounts:
            - {name: config, mountPath: /etc/caddy}
            - {name: storage, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: mcp-gateway}
        - name: storage
          persistentVolumeClaim: {claimName: mcp-gateway}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mcp-gateway
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: mcp-gateway
spec:
  selector: {app: mcp-gateway}
  # Any pod accepts any session, but each has its own server and that server's state.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 80, targetPort: http}
