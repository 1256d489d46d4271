"""Criteo days: their statistics and their checks."""
