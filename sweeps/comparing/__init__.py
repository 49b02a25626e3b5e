"""Comparing arms that are tuned alike.

driver.py    one command's life, for `compare:` and for finished sweeps
finished.py  finished sweeps as arms
starts.py    where an arm's search starts
searches.py  an arm's search: the middle of its ranges, and the leaders that it has found
fairness.py  what arms must share, and the refusal that names a difference
sessions.py  an arm's jobs outside its search
judging.py   which configurations run on the fresh seeds, and the outcome that follows
"""
