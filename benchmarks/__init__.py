"""Benchmarks of rebatch itself, on generated models.

Most report a ratio of two times from the same run, which depends less on the machine than a time.
"""
