"""Routes for operators: probes, metrics, the status page and /admin."""
