"""Reverse-mode differentiation of HLO: a tape, and a rule for each family of ops."""
