{{- /* One for each node rank. The pods that have the same index make one appliance. */}}
{{- $name := include "appliance.name" . }}
{{- $v := .Values }}
{{- $isSplit := gt (int $v.nodes) 1 }}
{{- range $rank := until (int $v.nodes) }}
{{- $serves := eq $rank 0 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}{{ if not $serves }}-node{{ $rank }}{{ end }}
  labels: {{- include "appliance.labels" $ | nindent 4 }}
spec:
  {{- if not $v.autoscaling.enabled }}
  replicas: {{ $v.replicas }}
  {{- end }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "appliance.labels" $ | nindent 6 }}
      app.kubernetes.io/component: node-{{ $rank }}
  template:
    metadata:
      labels: {{- include "appliance.labels" $ | nindent 8 }}
        app.kubernetes.io/component: node-{{ $rank }}
      annotations: {{ toJson $v.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would set variables that begin with APPLIANCE_.
      terminationGracePeriodSeconds: {{ add $v.drain.noticeSeconds $v.drain.seconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson $v.image.pullSecrets }}
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ toJson $v.tolerations }}
      affinity: {{ toJson $v.affinity }}
      {{- with $v.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      containers:
        - name: appliance
          image: {{ printf "%s:%s" $v.image.repository ($v.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            - appliance
            - serve
            - --host=0.0.0.0
            - --port=30000
            - --data-dir=/data
            - --drain-timeout={{ $v.drain.seconds }}
            {{- if $serves }}
            - --admin-host=0.0.0.0
            - --admin-port=30001
            - --shared-dir=/shared
            - --database-url-file=/secrets/database-url
            - --api-key-file=/secrets/api-key
            - --admin-api-key-file=/secrets/admin-api-key
            - --metrics-api-key-file=/secrets/metrics-api-key
            {{- end }}
            {{- if $v.grpc }}
            - --grpc-port=30002
            {{- end }}
            {{- if $isSplit }}
            - --nnodes={{ $v.nodes }}
            - --node-rank={{ $rank }}
            - --dist-init-addr={{ $name }}-$(POD_INDEX).{{ $name }}-pods:29500
            {{- end }}
            {{- with include "appliance.flags" $ | trim }}{{ nindent 12 . }}{{ end }}
          env:
            - { name: HOME, value: /tmp }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ include "appliance.secret" $ }}, key: hf-token, optional: true }
            {{- if or (index $v.flags "oidc-issuer") (index $v.flags "oidc_issuer") }}
            - name: APPLIANCE_OIDC_CLIENT_SECRET
              valueFrom:
                secretKeyRef: { name: {{ include "appliance.secret" $ }}, key: oidc-client-secret, optional: true }
            {{- end }}
            {{- if $isSplit }}
            - name: POD_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            {{- end }}
            {{- range $v.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: data, containerPort: 30000 }
            {{- if $serves }}
            - { name: admin, containerPort: 30001 }
            {{- if $v.grpc }}
            - { name: grpc, containerPort: 30002 }
            {{- end }}
            {{- end }}
          startupProbe:
            httpGet: { path: /health, port: data }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $v.startSeconds 5 }}
          readinessProbe:
            httpGet: { path: /ready, port: data }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe: # The appliance restarts an engine itself, so this asks only whether it answers.
            httpGet: { path: /liveness, port: data }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              {{- /* Node 0 needs the other nodes' ranks until its drain is over. */}}
              sleep: { seconds: {{ add $v.drain.noticeSeconds (ternary 0 $v.drain.seconds $serves) }} }
          {{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" $v.gpus)) dict (gt (int $v.gpus) 0) }}
          resources: {{ merge $gpus $v.resources | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: models, mountPath: /models }
            - { name: memory, mountPath: /dev/shm }
            - { name: scratch, mountPath: /tmp }
            {{- if $serves }}
            - { name: shared, mountPath: /shared }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            {{- end }}
      volumes:
        - name: memory
          emptyDir: { medium: Memory, sizeLimit: {{ $v.sharedMemory | quote }} }
        - name: scratch
          emptyDir: {}
        {{- with $v.storage.models.existingClaim }}
        - name: models
          persistentVolumeClaim: { claimName: {{ . | quote }} }
        {{- end }}
        {{- if $serves }}
        - name: shared
          persistentVolumeClaim:
            claimName: {{ $v.storage.shared.existingClaim | default (printf "%s-shared" $name) | quote }}
        - name: secrets
          secret:
            secretName: {{ include "appliance.secret" $ }}
            defaultMode: 288 # 0440
            items:
              {{- range list "database-url" "api-key" "admin-api-key" "metrics-api-key" }}
              - { key: {{ . }}, path: {{ . }} }
              {{- end }}
        {{- end }}
  # A pod deleted while the database is down has usage in its journal, to store when it returns.
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Retain, whenScaled: Retain }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- include "appliance.claim" $v.storage.data | nindent 8 }}
    {{- if not $v.storage.models.existingClaim }}
    - metadata: { name: models }
      spec:
        accessModes: [ReadWriteOnce]
        {{- include "appliance.claim" $v.storage.models | nindent 8 }}
    {{- end }}
{{- end }}
