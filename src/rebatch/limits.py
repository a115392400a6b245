"""Upper limits on what rebatch accepts. Each is checked before memory is allocated."""

MAX_BATCH = 1 << 20
MAX_INPUT_BYTES = 8 << 30  # the total size of the inputs generated for one batch
MAX_NESTING = 16  # how deeply If, Loop and Scan bodies may be nested in an original
# Batching and tuning add a few levels, so a file that is only read may have more. At 32, protobuf
# can no longer parse it.
MAX_FILE_NESTING = 28
MAX_NODES = 2_000_000  # counted after the model's local functions are inlined
MAX_PADDED_LENGTH = 1 << 24  # of a row that a signature may allow to be padded
MAX_SHARDS = 20_000  # of one data set, each of which is a job and a file
MAX_THREADS = 4096
MAX_EFFORT = 100
