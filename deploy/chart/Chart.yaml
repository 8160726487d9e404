apiVersion: v2
name: headrace
description: Serves many LLMs from fleets of Triton servers, within latency objectives.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
