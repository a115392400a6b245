"""Whether rows of different lengths may be padded into one batch."""
