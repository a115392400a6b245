"""How a rule says that it does not apply."""


class Decline(Exception):
    """A rule cannot batch this node. The driver then runs it once for each row."""
