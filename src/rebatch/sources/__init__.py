"""Checkpoints that are not ONNX files on a disk yet. Only `pytorch` and `export` import torch."""
