"""Quantizes models that others wrote, each in two lines, and checks what that gives."""
