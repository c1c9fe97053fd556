{{- /*
Helm never deletes a hook by itself, so each credential has an empty twin that replaces it and then
goes: at uninstall, or at the upgrade after which the chart no longer makes it. `helm template`
sees no cluster and renders none, for whatever applied its output would empty the real ones.
*/}}
{{- if lookup "v1" "Secret" .Release.Namespace "" }}
{{- $prefix := include "tensoryard.prefix" . }}
{{- $made := list }}
{{- $brought := list .Values.tls.clientCaSecret }}
{{- range include "tensoryard.services" . | fromYaml }}
{{- $brought = concat $brought (list .values.existingTlsSecret .values.existingTokenSecret) }}
{{- if and $.Values.tls.enabled (not .values.existingTlsSecret) }}
{{- $made = concat $made (list .tlsSecret (print $prefix "-ca")) }}
{{- end }}
{{- if and $.Values.auth.enabled (not .values.existingTokenSecret) }}
{{- $made = append $made .tokenSecret }}
{{- end }}
{{- end }}

{{- $objects := list (list "ConfigMap" "ca") (list "Secret" "ca") }}
{{- range list "agent" "executor" "profiles" }}
{{- $objects = concat $objects (list (list "Secret" (print . "-tls")) (list "Secret" (print . "-tokens"))) }}
{{- end }}
{{- range $objects }}
{{- $name := print $prefix "-" (last .) }}
{{- $found := lookup "v1" (first .) $.Release.Namespace $name }}
{{- $ours := and (dig "metadata" "annotations" "helm.sh/hook" "" $found) (eq (dig "metadata" "labels" "app.kubernetes.io/instance" "" $found) $.Release.Name) }}
{{- if or (has $name $made) (and $ours (not (has $name $brought))) }}
---
apiVersion: v1
kind: {{ first . }}
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  annotations:
    helm.sh/hook: {{ has $name $made | ternary "post-delete" "post-upgrade" }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- end }}
{{- end }}
