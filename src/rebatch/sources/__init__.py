"""Turn PyTorch and Hugging Face checkpoints into local ONNX files.

torch is optional, so `hub` does not import it.
"""
