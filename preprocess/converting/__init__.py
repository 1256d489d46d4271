"""`dprep convert`: documents from shards or tokenized records, into any format."""
