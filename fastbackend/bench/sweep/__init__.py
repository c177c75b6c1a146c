"""`fastbackend bench sweep`: random cases of every op, each beside the kernel that stock vLLM would run."""
