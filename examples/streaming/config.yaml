# From the repository's root: rebatch run --config examples/streaming/config.yaml
checkpoints:
  convolutions:
    factory: examples/streaming/streams.py:convolutions
    export: &traced {dynamo: false, opset_version: 14}
  recurrent:
    factory: examples/streaming/streams.py:recurrent
    export: *traced
  transformer:
    factory: examples/streaming/streams.py:transformer
    export: *traced
outdir: results/streaming
batch_sizes: [1, 8, 64]
