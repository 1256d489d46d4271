# `make demo` copies this beside the two folders that it tokenizes.
sequence_length: 48
global_batch_size: 4
steps: 5
sources:
  notes: {path: notes, weight: 70}
  weather: {path: weather, weight: 30, max_epochs: 2}
