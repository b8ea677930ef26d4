"""The demo: a server, a worker, the sidecar and simulated readers, on the embedded broker."""
