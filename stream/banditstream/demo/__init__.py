"""The demo: a worker, the sidecar and simulated readers, on the embedded broker."""
