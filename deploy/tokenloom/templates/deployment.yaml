{{- $model := .Values.model }}
{{- if not (or $model.gguf $model.id) }}
  {{- fail "set model.gguf or model.id" }}
{{- end }}
{{- if and $model.gguf (not $model.volume) }}
  {{- fail "model.gguf is a path inside model.volume, which is not set" }}
{{- end }}
{{- $repository := required "set image.repository" .Values.image.repository }}
{{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
{{- if lt (int .Values.port) 1024 }}
  {{- $sysctl := dict "name" "net.ipv4.ip_unprivileged_port_start" "value" "0" }}
  {{- $_ := set $security "sysctls" (append ($security.sysctls | default list) $sysctl | uniq) }}
{{- end }}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.port) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenloom.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ int .Values.loadSeconds }}
  strategy:
    {{- toYaml .Values.strategy | nindent 4 }}
  selector:
    matchLabels:
      {{- include "tokenloom.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tokenloom.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        {{- merge dict .Values.podAnnotations $scrape | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.timeoutSeconds 10 }}
      securityContext:
        {{- toYaml $security | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      {{- pick .Values "nodeSelector" "affinity" "tolerations" "topologySpreadConstraints" | toYaml | nindent 6 }}
      containers:
        - name: tokenloom
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # As flags, these refuse a second setting in `args`, which the probes would not follow.
          args:
            - --port={{ .Values.port }}
            - --shutdown-delay={{ int .Values.shutdown.delaySeconds }}
            - --graceful-termination-timeout={{ int .Values.shutdown.timeoutSeconds }}
            {{- with $model.gguf }}
            - {{ printf "--model-gguf=/models/%s" (trimPrefix "/models/" .) | quote }}
            {{- end }}
            {{- with $model.id }}
            - {{ printf "--model-id=%s" . | quote }}
            {{- end }}
            {{- range .Values.args }}
            - {{ include "tokenloom.string" . }}
            {{- end }}
          {{- pick .Values "env" "envFrom" "resources" "securityContext" | toYaml | nindent 10 }}
          ports:
            - name: http
              containerPort: {{ .Values.port }}
          # The port opens, and /livez passes, before the model loads.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # Puts the reason for a failed start in the pod's status.
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $model.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: cache
          {{- .Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: tmp
          emptyDir: {}
        {{- with $model.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
