"""The demo: a server, a worker, the sidecar and a simulated shop, on the embedded broker."""
