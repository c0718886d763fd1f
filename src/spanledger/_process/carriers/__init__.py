"""The carriers: at each boundary between processes, the patches that move a turn's ticket along with its work.

`_recorder/handoffs.py` has all that a carrier needs. Child programs get their ticket in `_process/programs.py`.
"""
