"""dprep's own engine: each step of a `tokenizers` pipeline as a numba kernel over a whole batch."""
