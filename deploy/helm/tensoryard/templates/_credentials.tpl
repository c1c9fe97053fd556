{{/*
The metadata of an object that holds credentials, from a list of the chart's context, the kind and
the name. It is a hook, because `helm rollback` restores every other object, and would bring back
a revoked token or a replaced CA. retirements.yaml removes it.
*/}}
{{- define "tensoryard.credential" -}}
{{- $root := first . }}
{{- with lookup "v1" (index . 1) $root.Release.Namespace (last .) }}
{{- if ne (dig "metadata" "labels" "app.kubernetes.io/instance" "" .) $root.Release.Name }}
{{- fail (printf "The %s %s is not this release's, and would be replaced. Rename or delete it, or give it as an existingTlsSecret or existingTokenSecret." .kind .metadata.name) }}
{{- end }}
{{- end -}}
helm.sh/hook: pre-install,pre-upgrade
# Or an upgrade from a revision in which this was no hook would delete it.
helm.sh/resource-policy: keep
{{- end }}

{{/* What an earlier revision made, as JSON, from the same list. An install starts afresh. */}}
{{- define "tensoryard.kept" -}}
{{- $root := first . }}
{{- if $root.Release.IsInstall }}{}{{ else }}
{{- lookup "v1" (index . 1) $root.Release.Namespace (last .) | toJson }}
{{- end }}
{{- end }}
