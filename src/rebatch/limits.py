"""Bounds on what rebatch accepts, each checked before the memory is taken."""

MAX_BATCH = 1 << 20
MAX_INPUT_BYTES = 8 << 30  # generated input for one batch
MAX_NESTING = 16  # If, Loop and Scan bodies inside one another
MAX_NODES = 2_000_000  # once local functions are inlined
MAX_THREADS = 4096
