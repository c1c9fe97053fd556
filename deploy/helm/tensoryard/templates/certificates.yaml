{{- /*
One CA, and a key for each service, so that none can pose as another. A certificate is kept across
upgrades until the CA, its names or the settings under `tls` change.
*/}}
{{- $services := list }}
{{- range include "tensoryard.services" . | fromYaml }}
{{- if not .values.existingTlsSecret }}{{ $services = append $services . }}{{ end }}
{{- end }}

{{- if and .Values.tls.enabled $services }}
{{- $name := print (include "tensoryard.prefix" .) "-ca" }}
{{- $ca := dict }}
{{- with (include "tensoryard.kept" (list . "Secret" $name) | fromJson).data }}
{{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
{{- $ca = genCAWithKey $name (max 7300 .Values.tls.days | int) (genPrivateKey "ecdsa") }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "tensoryard.labels" . | nindent 4 }}
  annotations: {{- include "tensoryard.credential" (list . "Secret" $name) | nindent 4 }}
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
---
# For clients, which must not need the right to read the CA's key.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "tensoryard.labels" . | nindent 4 }}
  annotations: {{- include "tensoryard.credential" (list . "ConfigMap" $name) | nindent 4 }}
data:
  ca.crt: {{ quote $ca.Cert }}

{{- range $services }}
{{- $domain := $.Values.clusterDomain }}
{{- $hosts := list .name (trimSuffix ".svc" .host) .host (print .host "." $domain) }}
{{- if eq .component "executor" }}
{{- $pods := printf "*.%s-pods.%s.svc" .name $.Release.Namespace }}
{{- $hosts = concat $hosts (list $pods (print $pods "." $domain)) }}
{{- end }}
{{- /* Loopback is for kubectl port-forward. */}}
{{- $hosts = append $hosts "localhost" }}
{{- $addresses := list "127.0.0.1" "::1" }}
{{- range $.Values.tls.extraNames }}
{{- if regexMatch "^[0-9.]+$|:" . }}
{{- $addresses = append $addresses . }}
{{- else }}
{{- $hosts = append $hosts . }}
{{- end }}
{{- end }}
{{- $request := list $ca.Cert $hosts $addresses $.Values.tls.days $.Values.tls.revision | toJson | sha256sum }}
{{- $kept := include "tensoryard.kept" (list $ "Secret" .tlsSecret) | fromJson }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ .tlsSecret }}
  {{- include "tensoryard.metadata" (set . "root" $) | nindent 2 }}
  annotations:
    {{- include "tensoryard.credential" (list $ "Secret" .tlsSecret) | nindent 4 }}
    checksum/request: {{ quote $request }}
data:
  {{- if eq $request (dig "metadata" "annotations" "checksum/request" "" $kept) }}
  {{- pick $kept.data "tls.crt" "tls.key" | toYaml | nindent 2 }}
  {{- else }}
  {{- $issued := genSignedCertWithKey .name $addresses $hosts (int $.Values.tls.days) $ca (genPrivateKey "ecdsa") }}
  tls.crt: {{ b64enc $issued.Cert }}
  tls.key: {{ b64enc $issued.Key }}
  {{- end }}
{{- end }}
{{- end }}
