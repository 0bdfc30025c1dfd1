apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # Envoy finds a new replica through cached DNS. Give it time to before an old one goes.
  minReadySeconds: 40
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "weir.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "weir.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      # Weir reads its settings from the environment, so keep Services' variables out of it.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "weir.labels" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: weir
          image: {{ quote .Values.image }}
          env:
            - {name: WEIR_WORKERS, value: {{ quote .Values.workers }}}
            {{- with .Values.redis.url }}
            - {name: WEIR_REDIS, value: {{ quote . }}}
            {{- end }}
            {{- if .Values.redis.secret }}
            - {name: WEIR_REDIS_PASSWORD_FILE, value: /etc/weir-redis/{{ .Values.redis.secretKey }}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 8081}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /ready, port: http}
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders, because Kubernetes never updates a file mounted on its own.
          volumeMounts:
            - {name: rules, mountPath: /etc/weir, readOnly: true}
            {{- if .Values.redis.secret }}
            - {name: redis, mountPath: /etc/weir-redis, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: rules
          configMap: {name: {{ .Values.rulesConfigMap | default (include "weir.name" .) | quote }}}
        {{- with .Values.redis.secret }}
        - name: redis
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
