"""dprep's own engine: each step of a tokenizer as kernels over a whole block of packed texts."""
