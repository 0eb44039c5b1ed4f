"""Benchmarks, the profiler and the soak test."""
