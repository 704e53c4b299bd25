"""The Kubernetes API client, watches and lease."""
