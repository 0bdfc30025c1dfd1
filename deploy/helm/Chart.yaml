apiVersion: v2
name: weir
description: A rate limit service for Envoy, shared by many proxies
version: 0.2.0
kubeVersion: ">=1.27.0-0"
