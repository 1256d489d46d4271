"""The tokenize job."""
