"""`dprep inspect --html`: a report as one page, with no scripts and nothing to fetch."""
