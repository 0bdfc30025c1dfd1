{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.alerts.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  {{- $alerts := .Files.Get "alerts.yaml" | fromYaml }}
  groups:
    {{- required "alerts.yaml must be a link to deploy/monitoring/alerts.yaml" $alerts.groups | toYaml | nindent 4 }}
{{- end }}
