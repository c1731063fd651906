{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "appliance.name" . }}
  labels: {{ merge (include "appliance.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  jobLabel: app.kubernetes.io/name # The alerts and dashboards look for job="appliance".
  selector:
    matchLabels: {{- include "appliance.labels" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: { name: {{ include "appliance.secret" . }}, key: metrics-api-key }
{{- end }}
