"""The one primitive behind every op, the kinds of `Op` that it runs, and its rules."""
