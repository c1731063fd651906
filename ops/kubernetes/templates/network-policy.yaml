{{- if gt (int .Values.nodes) 1 }}
# Ranks talk on any port and ask for no key, so only the release's own pods may reach those.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "appliance.name" . }}
  labels: {{- include "appliance.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "appliance.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "appliance.labels" . | nindent 14 }}
    - ports:
        - port: data
        - port: admin
        {{- if .Values.grpc }}
        - port: grpc
        {{- end }}
{{- end }}
