# From the repository's root: rebatch run --config examples/streaming/config.yaml
# The names show which output feeds which input: ns0 is the next s0.
checkpoints:
  convolutions:
    factory: examples/streaming/streams.py:convolutions
    export:
      dynamo: false
      opset_version: 14
      input_names: [frame, s0, s1, s2, s3, s4, s5]
      output_names: [output, ns0, ns1, ns2, ns3, ns4, ns5]
  recurrent:
    factory: examples/streaming/streams.py:recurrent
    export: &four_states
      dynamo: false
      opset_version: 14
      input_names: [frame, s0, s1, s2, s3]
      output_names: [output, ns0, ns1, ns2, ns3]
  transformer:
    factory: examples/streaming/streams.py:transformer
    export: *four_states
outdir: results/streaming
batch_sizes: [1, 8, 64]
