"""The training speed measurements."""
