"""Linear layers of 4-bit checkpoints, as both engines run them. Imports no engine."""
