"""Conversations to text, and the spans of it that the assistant wrote."""
