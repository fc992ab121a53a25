"""The commands ``benchmark``, ``reproduce`` and ``speed``, each in its own package, and what they share."""
