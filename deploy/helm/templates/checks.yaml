{{- if and (include "weir.replicated" .) (not .Values.redis.url) }}
  {{- fail "more than one replica needs redis.url, or each would count alone" }}
{{- end }}
{{- if and .Values.redis.secret (not .Values.redis.url) }}
  {{- fail "redis.secret needs redis.url" }}
{{- end }}
{{- if regexMatch "://[^@]*:.+@" .Values.redis.url }}
  {{- fail "redis.url must not hold a password: put it in a Secret, and name that in redis.secret" }}
{{- end }}
{{- if eq (empty .Values.rules) (empty .Values.rulesConfigMap) }}
  {{- fail "set either rules (--set-file rules=FILE) or rulesConfigMap" }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
  {{- if not .Values.networkPolicy.envoy }}
    {{- fail "networkPolicy.envoy must say who may call Weir" }}
  {{- end }}
  {{- if and .Values.serviceMonitor.enabled (not .Values.networkPolicy.prometheus) }}
    {{- fail "networkPolicy.prometheus must say who may scrape Weir" }}
  {{- end }}
{{- end }}
