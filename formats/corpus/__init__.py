"""Raw text corpora: recognising a file, and reading its records."""
