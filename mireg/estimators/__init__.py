"""Bounds on the information in a code, from its posteriors. The metrics and `measure` share them."""
