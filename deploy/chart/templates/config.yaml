apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
data:
  config.yaml: {{ toJson .Values.config }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
---
# The control process writes its data, which upgrades therefore leave alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-weights
---
{{- $name := print .Release.Name "-control" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 43 | b64enc) }}
