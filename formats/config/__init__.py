"""YAML within limits, typed values that know their line, and cache keys."""
