# See docs/fleet.md.

image:
  repository: appliance # Build the Dockerfile, and push it to a registry of yours.
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret that you make, with database-url, api-key, admin-api-key and metrics-api-key, and
# perhaps hf-token and oidc-client-secret. Default: one with the name of the release's other objects.
secretName: ""

# Flags of `appliance serve`, without their dashes: see docs/flags.md. A list repeats its flag.
# Unless tp-size, pp-size or dp-size is given, tensor parallelism spans all of an appliance's GPUs.
flags:
  log-format: json

replicas: 2 # Appliances.
nodes: 1 # Pods that make one appliance, for a model that one machine cannot hold.
gpus: 1 # In each pod. With 0, use the CPU image.
grpc: false # Serve gRPC too, on port 30002.

startSeconds: 3600 # To fetch and load the model, and to catch up with the fleet.
drain:
  noticeSeconds: 10 # It still takes requests, while the Service and any gateway drop it.
  seconds: 30 # Running requests then get this long.

storage:
  # One for each pod, which outlives it: the usage journal, the active weights, kernel caches.
  data: { size: 10Gi, className: "" }
  # One for each pod too, unless existingClaim names one that all can mount.
  models: { size: 100Gi, className: "", existingClaim: "" }
  # One for all, so it must be ReadWriteMany: adapters, tenants' files, checkpoints, snapshots.
  shared: { size: 100Gi, className: "", existingClaim: "" }
sharedMemory: 4Gi # NCCL uses it between a machine's GPUs. It counts as the pod's memory.

service:
  type: ClusterIP
  annotations: {}

maxUnavailable: 1 # Pods that a node drain may evict at once.

serviceMonitor: # Needs the Prometheus Operator.
  enabled: false
  interval: 15s
  labels: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  scaleDownSeconds: 600 # A start costs minutes, so load must stay low for this long.
  # With prometheusUrl, KEDA keeps the live sequences, running or waiting, at this many a replica.
  prometheusUrl: ""
  sequences: 64
  # Without it, a HorizontalPodAutoscaler reads sglang:utilization from the custom metrics API.
  utilization: 0.7

resources:
  requests: { cpu: "4", memory: 16Gi }
env: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
