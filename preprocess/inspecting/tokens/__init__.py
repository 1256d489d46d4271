"""Token shards: their counts, their checks, and single documents."""
