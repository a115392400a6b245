import os

# These tests submit jobs, so they must meet no scheduler but the one that run.sh starts.
collect_ignore_glob = [] if "REBATCH_TEST_CLUSTER" in os.environ else ["test_*.py"]
