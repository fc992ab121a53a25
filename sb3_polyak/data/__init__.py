"""Collection, validation and storage of transitions."""
