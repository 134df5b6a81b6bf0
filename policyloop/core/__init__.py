"""Everything that decides. `decide.py` explains the design."""
