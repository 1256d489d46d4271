"""Bytes on disk: how each format is read, written and checked."""
