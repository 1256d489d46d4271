"""`dprep criteo convert`: parse, tally, number the ids, shuffle, write, expand."""
