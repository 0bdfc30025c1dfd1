{{- if .Values.rules }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
data:
  {{- dict "rules.yaml" .Values.rules | toYaml | nindent 2 }}
{{- end }}
