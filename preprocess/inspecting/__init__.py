"""`dprep inspect`: typed reports on prepared files, whoever wrote them.

`inspect.py` has the entry points, and `recognise.py` decides what a path holds. Each kind of
prepared data has a subpackage, whose `describe.py` makes its report.
"""
