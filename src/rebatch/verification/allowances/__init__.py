"""The causes for which a row may lie outside the tolerance, each with its test and its bound."""
