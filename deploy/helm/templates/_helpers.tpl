{{- define "weir.name" -}}
{{ contains "weir" .Release.Name | ternary .Release.Name (printf "%s-weir" .Release.Name) }}
{{- end }}

{{- define "weir.labels" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "weir.metadata" -}}
name: {{ include "weir.name" . }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "weir.labels" . | nindent 2 }}
{{- end }}

{{/* "true" if there can be more than one replica, and otherwise empty. */}}
{{- define "weir.replicated" -}}
{{ if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end }}
{{- end }}
