"""`Runner.map`: run single rows of any shapes in batches, and hand each one's result back."""
