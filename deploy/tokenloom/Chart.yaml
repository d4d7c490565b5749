apiVersion: v2
name: tokenloom
description: A Text Generation Inference backend for GGUF models on CPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
