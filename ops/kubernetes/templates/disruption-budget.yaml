apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "appliance.name" . }}
  labels: {{- include "appliance.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow # For the other pods of an appliance that has lost one.
  selector:
    matchLabels: {{- include "appliance.labels" . | nindent 6 }}
