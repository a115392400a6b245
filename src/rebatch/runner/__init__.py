"""Run a batched model as its users do: step by step, with its states, on a CPU or a GPU."""
