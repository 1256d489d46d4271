"""`dprep inspect`: typed reports on prepared files, whoever wrote them."""
