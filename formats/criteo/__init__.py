"""Criteo click logs: the tables that come in, and the arrays that torchrec and dlrm read."""
