"""Tokenizers: finding and loading one, and choosing the engine that encodes with it."""
