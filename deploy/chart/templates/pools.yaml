{{- $pools := include "headrace.pools" . | fromYaml }}
{{- range $name, $pool := $pools }}
{{- $fullName := print $.Release.Name "-pool-" $name }}
{{- $labels := include "headrace.labels" (list $ "pool") | fromYaml | merge (dict "headrace/pool" $name) | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $fullName }}
  labels: {{ $labels }}
spec:
  {{- /* An upgrade must not undo what an autoscaler has set. */}}
  {{- if and (hasKey $pool.place "replicas") (or (not $pool.autoscale) $pool.autoscale.dry_run) }}
  replicas: {{ int $pool.place.replicas }}
  {{- end }}
  progressDeadlineSeconds: 7200
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 10%}}
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {headrace/build: {{ toJson $pool.built | sha256sum | quote }}}
    spec:
      {{- include "headrace.serverPod" (list $ $pool) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.noticeSeconds 40 }}
      containers:
        - name: triton
          args:
            - repository
            - launch
            - --config=/etc/headrace/config.yaml
            - --pool={{ $name }}
            - --host=0.0.0.0
            - --wait
            - --ready-file=/tmp/ready
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          readinessProbe: {exec: {command: [test, -f, /tmp/ready]}, periodSeconds: 2}
          startupProbe: {httpGet: {port: 8000, path: /v2/health/live}, periodSeconds: 2, failureThreshold: 3600}
          livenessProbe: {httpGet: {port: 8000, path: /v2/health/live}, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle: {preStop: {exec: {command: [sleep, "{{ $.Values.noticeSeconds }}"]}}}
          {{- include "headrace.serverContainer" (list $ $pool) | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $fullName }}
  labels: {{ $labels }}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports:
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $fullName }}
spec:
  maxUnavailable: 10%
  selector: {matchLabels: {{ $labels }}}
{{- end }}
