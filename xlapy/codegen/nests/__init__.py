"""The schedule of attention and its kin: what all processors share, and what each adds."""
