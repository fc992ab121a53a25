"""Gradient estimation and the parameter updates of the policy and the critic."""
