"""The checks behind `fastbackend doctor`."""
