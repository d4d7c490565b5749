apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tokenloom.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tokenloom.selector" . | nindent 6 }}
