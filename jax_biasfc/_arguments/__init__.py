"""Checks and normalizes arguments, the same way for the ops and for their references."""
