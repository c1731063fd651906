apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "appliance.name" . }}
  labels: {{- include "appliance.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow # The rest of an appliance that has lost a pod.
  selector:
    matchLabels: {{- include "appliance.labels" . | nindent 6 }}
