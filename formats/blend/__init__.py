"""Blends: their config and key, their sources, and the samples that their indices give."""
