{{- $name := include "appliance.name" . }}
{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if gt (int .Values.nodes) 1 }}
  {{- fail "autoscaling would add pods of node 0 alone: with nodes above 1, set replicas" }}
{{- end }}
{{- $target := dict "apiVersion" "apps/v1" "kind" "StatefulSet" "name" $name }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" $scaling.scaleDownSeconds) }}
{{- if $scaling.prometheusUrl }}
{{- $ours := printf "{namespace=%q,service=\"%s-admin\"}" .Release.Namespace $name }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "appliance.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $behavior }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ $scaling.prometheusUrl | quote }}
        threshold: {{ $scaling.sequences | quote }}
        query: >-
          sum(sglang:num_running_reqs{{ $ours }})
          + sum(sglang:num_queue_reqs{{ $ours }})
          - sum(sglang:num_running_reqs_offline_batch{{ $ours }})
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "appliance.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: Pods
      pods:
        metric: { name: "sglang:utilization" }
        target: { type: AverageValue, averageValue: {{ $scaling.utilization | quote }} }
{{- end }}
{{- end }}
