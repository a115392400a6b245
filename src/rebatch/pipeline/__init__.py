"""What the Snakemake rules call. Planning imports neither onnx nor onnxruntime."""
