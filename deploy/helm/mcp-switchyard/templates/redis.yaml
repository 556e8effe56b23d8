{{- if .Values.redis.enabled }}
{{- $name := printf "%s-redis" (include "switchyard.name" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          args: [--save, "", --maxmemory, 128mb, --maxmemory-policy, volatile-lru]
          ports: [{containerPort: 6379}]
          readinessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 50m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext: {{ include "switchyard.hardened" . }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports: [{port: 6379}]
---
# It has no password, and holds the ids of upstream sessions.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ include "switchyard.labels" . }}
{{- end }}
