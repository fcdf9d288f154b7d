"""Metrics, traces and what the Ray dashboard shows. Only `spans` imports the OpenTelemetry SDK."""
