{{- define "switchyard.name" -}}
{{- ternary .Release.Name (printf "%s-switchyard" .Release.Name) (contains "switchyard" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "switchyard.labels" -}}
{app.kubernetes.io/name: mcp-switchyard, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end -}}

{{- define "switchyard.hardened" -}}
{runAsNonRoot: true, runAsUser: 65532, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}
{{- end -}}
