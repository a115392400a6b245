"""Find out what only a run of the original shows: its states, its batch axes and its slots.

The entry point is `settling.settle_axes_and_states`. It asks `states` which outputs are fed back,
`fixed_batch` where the slots of a model traced above batch 1 lie, `hidden_batch` whether it was so
traced although its batch is declared as open, and `mixing` whether an open axis can be the batch.
They all run the model through `original`, and use the test of slots in `slot_independence`.
"""
