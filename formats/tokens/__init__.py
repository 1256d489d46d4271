"""Tokenized documents."""
