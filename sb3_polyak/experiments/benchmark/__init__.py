"""Algorithms compared over tasks and seeds."""
