image:
  # Where you pushed the image that the Dockerfile builds.
  repository: ""
  # Empty is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Set `gguf`, `id` or both.
model:
  # The path of a GGUF file inside `volume`.
  gguf: ""
  # A hub repository, or a folder under /models.
  id: ""
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}. It is mounted
  # read-only on /models.
  volume: {}

# Any volume source, for downloads and conversions in /data. Empty is an emptyDir, with which each
# new pod downloads again.
cacheVolume: {}

# More flags, such as [--max-total-tokens, "8192"].
args: []
# More variables, as in a container: HF_TOKEN and API_KEY belong in a Secret.
env: []
envFrom: []
# More volumes, such as one for --state-dir.
volumes: []
volumeMounts: []

# The threads and the KV pool follow the limits.
resources:
  limits:
    cpu: 4
    memory: 8Gi
  # Empty is the same as the limits.
  requests: {}

# Without autoscaling.
replicas: 1

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Averages for each pod, of gauges in /metrics. They need an adapter for custom metrics; null
  # leaves one out.
  gauges:
    tgi_batch_current_size: 16
    tgi_queue_size: 4
  # A percentage of the requested CPU, for a cluster without such an adapter; 0 is none. One
  # running request takes every core, so this adds pods early.
  cpuUtilization: 0

# A new pod is ready before an old one stops. A volume that only one node can mount needs
# {type: Recreate, rollingUpdate: null}.
strategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 25%
    maxUnavailable: 0

# How long a pod may take to download, convert and load before a rollout counts as failed.
loadSeconds: 1800

shutdown:
  # How long a pod still accepts requests, while the cluster stops routing to it.
  delaySeconds: 5
  # How long it then has to finish them. The grace period is both, and ten seconds more.
  timeoutSeconds: 90

# The container's.
port: 3000

service:
  type: ClusterIP
  port: 80
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
nodeSelector: {}
affinity: {}
tolerations: []
topologySpreadConstraints: []
