apiVersion: v2
name: appliance
description: A fleet of LLM inference servers that share one Postgres and one folder.
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
