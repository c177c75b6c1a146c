"""Kernel benchmarks, and the timing that the other commands share."""
