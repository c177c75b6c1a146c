"""Runs an engine with and without fastbackend in child processes, and compares speed and log-probabilities."""
