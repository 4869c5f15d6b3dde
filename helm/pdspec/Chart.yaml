apiVersion: v2
name: pdspec
description: An LLM serving cluster with split prefill and decode, and speculation on both
type: application
version: 0.2.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
