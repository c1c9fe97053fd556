{{- /* The mistakes that values.schema.json cannot see, or cannot explain. Renders nothing. */}}
{{- $services := include "tensoryard.services" . | fromYaml }}
{{- if not $services }}
{{- fail "No service is enabled. Set agent.enabled, executor.enabled or profiles.enabled." }}
{{- end }}
{{- if not (regexMatch "^[a-z]" .Release.Name) }}
{{- fail "The release's name begins its Services' names, so start it with a letter." }}
{{- end }}
{{- if not (or .Values.insecure (and .Values.tls.enabled .Values.auth.enabled)) }}
{{- fail "Without both TLS and tokens, whoever reaches a service can use it. Set tls.enabled and auth.enabled, or accept the risk with insecure=true." }}
{{- end }}
{{- if and .Values.tls.clientCaSecret (not .Values.tls.enabled) }}
{{- fail "Client certificates need TLS. Set tls.enabled, or empty tls.clientCaSecret." }}
{{- end }}

{{- range $services }}
{{- if and $.Values.auth.enabled (not .values.existingTokenSecret) }}
{{- $setting := print .component ".tokens" }}
{{- if not .values.tokens }}
{{- fail (printf "%s is empty, so nobody could call. Add an entry such as {name: alice}, or set %s.existingTokenSecret." $setting .component) }}
{{- end }}
{{- $taken := list "tokens" "metrics-token" }}
{{- range .values.tokens }}
{{- if not (regexMatch "^[A-Za-z0-9][\\w.-]*$" .name) }}
{{- fail (printf "%s has the name %q, which cannot be a Secret's key. Use letters, digits, '-', '_' and '.', and put the full name under `principal`." $setting .name) }}
{{- end }}
{{- if has .name $taken }}
{{- fail (printf "In %s the name %q is taken. Choose another; two tokens may share a `principal`." $setting .name) }}
{{- end }}
{{- if not (regexMatch "^[[:graph:]]*$" (.principal | default "")) }}
{{- fail (printf "%s has the principal %q. Write it in ASCII, without spaces." $setting .principal) }}
{{- end }}
{{- $taken = append $taken .name }}
{{- end }}
{{- end }}
{{- end }}

{{- with ($services.agent).values }}
{{- if and .existingTokenSecret $.Values.auth.enabled $.Values.monitoring.podMonitors }}
{{- $secret := lookup "v1" "Secret" $.Release.Namespace .existingTokenSecret }}
{{- if and $secret (not (dig "data" "metrics-token" "" $secret)) }}
{{- fail (printf "Prometheus needs a token to see the agent's workloads. In the Secret %s, put one under the key metrics-token, and add the line `TOKEN prometheus metrics` to `tokens`." .existingTokenSecret) }}
{{- end }}
{{- end }}
{{- end }}

{{- with ($services.executor).values }}
{{- if and (gt (int .hosts) 1) (gt (int .replicas) 1) }}
{{- fail "A release runs one slice. Set executor.replicas=1, and install another release for another slice." }}
{{- end }}
{{- if eq .platform "tpu" }}
{{- if not (regexMatch "^[1-9][0-9]*(x[1-9][0-9]*){1,2}$" .tpu.topology) }}
{{- fail (printf "executor.tpu.topology is %q. Write the node pool's topology, such as 2x4 or 2x2x2." .tpu.topology) }}
{{- end }}
{{- $chips := 1 }}
{{- range splitList "x" .tpu.topology }}{{ $chips = mul $chips . }}{{ end }}
{{- if mod $chips .tpu.chipsPerHost }}
{{- fail (printf "A %s slice has %d chips, which hosts with %v cannot share. Set executor.tpu.chipsPerHost to the chips of one node." .tpu.topology $chips .tpu.chipsPerHost) }}
{{- end }}
{{- $hosts := div $chips .tpu.chipsPerHost }}
{{- if ne $hosts (int64 .hosts) }}
{{- fail (printf "A %s slice has %d chips, and a host %v. Set executor.hosts=%d, or correct executor.tpu." .tpu.topology $chips .tpu.chipsPerHost $hosts) }}
{{- end }}
{{- end }}
{{- if and (eq .platform "gpu") (not (regexMatch "/" (dig "resources" "limits" dict . | keys | join " "))) }}
{{- fail "executor.platform is gpu, but the pod asks for none. Add `nvidia.com/gpu: 1` to executor.resources.limits." }}
{{- end }}
{{- end }}

{{- with ($services.profiles).values }}
{{- if and .bucket.url (not (regexMatch "^s3://[^/]" .bucket.url)) }}
{{- fail (printf "profiles.bucket.url is %q. Write s3://BUCKET/PREFIX, and for a store other than Amazon's also set profiles.bucket.endpoint." .bucket.url) }}
{{- end }}
{{- if and (not .bucket.url) (or .bucket.endpoint .bucket.credentialsSecret) }}
{{- fail "A bucket's endpoint or credentials are set, but no bucket. Set profiles.bucket.url." }}
{{- end }}
{{- if and (not .bucket.url) (or .autoscaling.enabled (gt (int .replicas) 1)) }}
{{- fail "Converters cannot share a volume. Set profiles.bucket.url, or keep profiles.replicas=1 with no autoscaling." }}
{{- end }}
{{- if and .autoscaling.enabled (gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas)) }}
{{- fail "profiles.autoscaling.minReplicas is above maxReplicas. Lower the one or raise the other." }}
{{- end }}
{{- if not (regexMatch "^(off|[1-9][0-9]*[hd])$" (toString .retention)) }}
{{- fail (printf "profiles.retention is %v. Write hours or days, such as 12h or 30d, or \"off\" in quotes." .retention) }}
{{- end }}
{{- end }}
