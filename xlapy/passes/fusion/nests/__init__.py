"""Attention and its kin: how they are recognised, masked, planned and proposed for fusion."""
