{{- define "tensoryard.executor.own" -}}
{{- $values := .values }}
{{- $domain := printf "%s-pods.%s.svc" .name .root.Release.Namespace }}
{{- $volume := include "tensoryard.mebibytes" (list "executor.volume.size" $values.volume.size) }}
args:
  - --platform={{ $values.platform }}
  - --disk-cache={{ div $volume 2 }}MiB
  - --snapshot-quota={{ div (mul $volume 2) 5 }}MiB
{{- if gt (int $values.hosts) 1 }}
  - --slice-secret-file=/etc/tensoryard/slice/secret
  {{- if .root.Values.networkPolicy.enabled }}
  - --behind-network-policy
  {{- end }}
volumes:
  - {name: slice, secret: {secretName: {{ .name }}-slice}}
volumeMounts:
  - {name: slice, mountPath: /etc/tensoryard/slice, readOnly: true}
{{- end }}
{{- if eq $values.platform "tpu" }}
nodeSelector:
  cloud.google.com/gke-tpu-accelerator: {{ quote $values.tpu.accelerator }}
  cloud.google.com/gke-tpu-topology: {{ quote $values.tpu.topology }}
limits:
  google.com/tpu: {{ $values.tpu.chipsPerHost }}
{{- end }}
env:
  {{- if eq $values.platform "cpu" }}
  - {name: JAX_PLATFORMS, value: cpu}
  {{- end }}
{{- if gt (int $values.hosts) 1 }}
  - {name: TENSORYARD_HOSTS, value: {{ quote $values.hosts }}}
  - {name: TENSORYARD_COORDINATOR, value: "{{ .name }}-0.{{ $domain }}:7412"}
  - name: TENSORYARD_HOST_INDEX
    valueFrom:
      fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
  {{- if eq $values.platform "tpu" }}
  {{- $hosts := list }}
  {{- range until (int $values.hosts) }}
  {{- $hosts = append $hosts (printf "%s-%d.%s" $.name . $domain) }}
  {{- end }}
  # libtpu needs these two, and GKE sets them only for the pods of a Job.
  - {name: TPU_WORKER_ID, value: $(TENSORYARD_HOST_INDEX)}
  - {name: TPU_WORKER_HOSTNAMES, value: {{ join "," $hosts | quote }}}
  {{- end }}
# No host is healthy until the last has pulled its image and joined.
startupMinutes: 30
{{- end }}
{{- end }}

{{- with (include "tensoryard.services" . | fromYaml).executor }}
{{- $_ := set . "root" $ }}
{{- $slice := gt (int .values.hosts) 1 }}
{{- if $slice }}
{{- if not (or $.Values.networkPolicy.enabled $.Values.insecure) }}
{{- fail "JAX takes no credentials between a slice's hosts, so only the network policy keeps others out. Set networkPolicy.enabled, or accept the risk with insecure=true." }}
{{- end }}
{{- $kept := (lookup "v1" "Secret" $.Release.Namespace (print .name "-slice")).data | default dict }}
# With this the hosts prove to each other that they belong to the slice.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}-slice
  {{- include "tensoryard.metadata" . | nindent 2 }}
data:
  secret: {{ $kept.secret | default (randAlphaNum 48 | b64enc) }}
---
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .name }}
  {{- include "tensoryard.metadata" . | nindent 2 }}
spec:
  serviceName: {{ .name }}-pods
  replicas: {{ mul .values.hosts .values.replicas }}
  podManagementPolicy: Parallel
  # A rolling update would wait for a new host to be ready among hosts of the old version.
  updateStrategy:
    type: {{ ternary "OnDelete" "RollingUpdate" $slice }}
  selector:
    matchLabels: {{- toYaml .selector | nindent 6 }}
  template:
    {{- include "tensoryard.pod" (set . "own" (include "tensoryard.executor.own" .)) | nindent 4 }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .values.volume.size }}}
---
# Gives each pod a name of its own.
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}-pods
  {{- include "tensoryard.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # The hosts of a slice must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {{- toYaml .selector | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .port }}, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  {{- include "tensoryard.metadata" . | nindent 2 }}
  {{- with .values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .values.service.type }}
  {{- if ne .values.service.type "ClusterIP" }}
  # Keeps the caller's address, which the affinity and the NetworkPolicy go by.
  externalTrafficPolicy: Local
  {{- end }}
  # A session lives in one process, so a client that reconnects must come back to it.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: 86400}
  selector:
    {{- toYaml .selector | nindent 4 }}
    {{- if $slice }}
    statefulset.kubernetes.io/pod-name: {{ .name }}-0
    {{- end }}
  ports:
    - {name: grpc, port: {{ .port }}, targetPort: grpc}
{{- end }}
