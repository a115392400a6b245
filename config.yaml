# docs/configuration.md describes every key. Relative paths start at the working directory.

# The models to convert: one or more files, folders, globs or chains, or a mapping of names to them.
checkpoints:
  # A synthetic encoder and decoder shaped like the SONIC controller, with random weights.
  - demo://sonic
  # The same two, wired into one model. See docs/chains.md.
  - name: controller
    chain:
      encoder: demo://sonic/model_encoder
      decoder: demo://sonic/model_decoder
    wire:
      "decoder.obs_dict[0:64]": encoder.encoded_tokens
outdir: results

batch_sizes: [1, 2, 3, 8, 64, 256]
threads: 8 # the CPUs that each job asks for; it never uses more than it is granted
deadline_ms: 20 # the p99 latency that the recommended batch size has to meet
seed: 0 # for the generated test rows and the demo's weights
providers: [cpu] # or [cuda]; with [cpu, openvino], tuning chooses the faster

# Settings for single models, chosen by a glob on the file's stem or the chain's name, as in
#   "model_encoder":
#     axes: {sr: shared}
#     inputs: {obs_dict: {columns: {0: [0, 1, 2]}}}
models: {}
