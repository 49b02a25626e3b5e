"""The decisions of a search. Nothing here reads or writes a file.

samplers/       which values a trial gets; `sampler.py` has the table of samplers
stopping/       how far each trial trains; `__init__.py` has the table of rules
curves          how trials rank, from their learning curves
confirmation    whether the winner beats the baseline on fresh seeds
"""
