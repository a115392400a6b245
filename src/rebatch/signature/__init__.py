"""A model's interface: its batch axes, its states, and how rows are joined and split."""
