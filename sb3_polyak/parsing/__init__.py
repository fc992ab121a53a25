"""Parsers for the values in flags and configs."""
