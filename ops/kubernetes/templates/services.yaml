{{- $name := include "appliance.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "appliance.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "appliance.servers" . | nindent 4 }}
  ports:
    - { name: data, port: 30000, targetPort: data }
    {{- if .Values.grpc }}
    - { name: grpc, port: 30002, targetPort: grpc }
    {{- end }}
---
# Separate from the data port, so that publishing that one does not publish the admin API.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-admin
  labels: {{- include "appliance.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  selector: {{- include "appliance.servers" . | nindent 4 }}
  ports:
    - { name: admin, port: 30001, targetPort: admin }
---
# A DNS name for each pod, ready or not: ranks rendezvous before they are ready, and trainers wake sleeping pods.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  labels: {{- include "appliance.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "appliance.labels" . | nindent 4 }}
  ports:
    - { name: data, port: 30000, targetPort: data }
