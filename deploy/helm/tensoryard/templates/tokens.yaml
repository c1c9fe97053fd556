{{- /* Each token stands under its name, for clients, and in the server's file, `tokens`. */}}
{{- range include "tensoryard.services" . | fromYaml }}
{{- if and $.Values.auth.enabled (not .values.existingTokenSecret) }}
{{- $secret := list $ "Secret" .tokenSecret }}
{{- $kept := (include "tensoryard.kept" $secret | fromJson).data | default dict }}
{{- $tokens := .values.tokens }}
{{- if eq .component "agent" }}
{{- $tokens = append $tokens (dict "name" "metrics-token" "principal" "prometheus" "access" "metrics") }}
{{- end }}
{{- $file := "" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .tokenSecret }}
  {{- include "tensoryard.metadata" (set . "root" $) | nindent 2 }}
  annotations: {{- include "tensoryard.credential" $secret | nindent 4 }}
data:
  {{- range $tokens }}
  {{- $token := get $kept .name | b64dec | default (randAlphaNum 48) }}
  {{- $file = printf "%s%s %s %s\n" $file $token (.principal | default .name) (.access | default "control") }}
  {{ quote .name }}: {{ b64enc $token }}
  {{- end }}
  tokens: {{ b64enc $file }}
{{- end }}
{{- end }}
