# docs/configuration.md describes every key. Relative paths start at the working directory.

# One or many: a file, a folder or a glob. A mapping of names to paths works too.
# demo://sonic builds a synthetic pair shaped like the SONIC controller, with random weights.
checkpoints: demo://sonic
outdir: results

batch_sizes: [1, 2, 3, 8, 64, 256]
threads: 8 # what a job asks for; it uses what it was given
deadline_ms: 20
seed: 0
providers: [cpu]

# Settings for single models, by a glob on the file's stem, as in
#   "model_encoder":
#     axes: {sr: shared}
#     inputs: {obs_dict: {columns: {0: [0, 1, 2]}}}
models: {}
