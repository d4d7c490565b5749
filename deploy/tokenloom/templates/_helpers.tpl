{{- define "tokenloom.name" -}}
{{- $name := printf "%s-%s" .Release.Name .Chart.Name -}}
{{- ternary .Release.Name $name (contains .Chart.Name .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "tokenloom.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tokenloom.metadata" -}}
name: {{ include "tokenloom.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tokenloom.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Helm reads numbers as floats, and would print 2000000 as 2e+06. */}}
{{- define "tokenloom.string" -}}
{{- ternary . (toJson .) (kindIs "string" .) | quote -}}
{{- end }}
