"""The latency of each feature, on small and large inputs: `python -m toolkit.bench.latency`."""
