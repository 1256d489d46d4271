"""`dprep blend`: plan a blend's order, write its indices, and compare two blends."""
