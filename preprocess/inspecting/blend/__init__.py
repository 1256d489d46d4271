"""Blends and Megatron's caches, and the checks of their index arrays."""
