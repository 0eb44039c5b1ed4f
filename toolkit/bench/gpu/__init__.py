"""`make test-gpu`: the GPU tests, then the engine's benchmarks and targets, in one JSON report."""
