import os

# Before JAX is imported: the tests of ranks and shards run on eight real CPU devices.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

pytest_plugins = ["tests.support.servers"]
