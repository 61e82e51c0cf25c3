"""The passes, a file each. `pipeline.py` lists them in order."""
