{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not (or .cpuUtilization (.gauges | default dict | values | compact)) }}
  {{- fail "autoscaling needs gauges or cpuUtilization" }}
{{- end -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "tokenloom.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "tokenloom.name" $ }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- range $gauge, $average := .gauges }}
    {{- if $average }}
    - type: Pods
      pods:
        metric: {name: {{ quote $gauge }}}
        target: {type: AverageValue, averageValue: {{ include "tokenloom.string" $average }}}
    {{- end }}
    {{- end }}
    {{- with .cpuUtilization }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
{{- end }}
{{- end }}
