{{- if not .Values.storage.shared.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "appliance.name" . }}-shared
  labels: {{- include "appliance.labels" . | nindent 4 }}
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [ReadWriteMany]
  {{- include "appliance.claim" .Values.storage.shared | nindent 2 }}
{{- end }}
