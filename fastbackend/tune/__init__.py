"""What `fastbackend tune` measures, and how."""
