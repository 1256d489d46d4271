"""Whole processes, measured beside their peers in one run. See docs/benchmarks.md."""
