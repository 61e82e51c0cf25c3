"""Bounded dynamic shapes: an array is stored at its bound, and its true sizes travel beside it."""
