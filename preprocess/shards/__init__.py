"""One way to token shards: read records, transform them, encode them, write them."""
