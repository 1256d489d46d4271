"""Conversations to text, and the stretches of it that the assistant wrote."""
