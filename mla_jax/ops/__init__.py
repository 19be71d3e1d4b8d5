"""The public ops, a folder for each.

`op.py` has the public function and its stages, `xla.py` their portable form, `reference.py` the
same maths in NumPy, `sharding.py` the rule for a mesh, and `cases.py` what `check` and `bench` run.
A reference has arithmetic of its own, but takes the same repacked weights and RoPE tables.
"""
