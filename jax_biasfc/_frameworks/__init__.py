"""Support for model libraries. Only the files that are named for a library import it."""
