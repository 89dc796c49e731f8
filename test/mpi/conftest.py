"""Sets pytest up for the shared modules."""

import signal

import pytest

# So that a failed assertion in them is explained as it is in a test.
pytest.register_assert_rewrite("harness", "mpi4py_suite")
# So that a terminated run ends its job, as an interrupted one does.
signal.signal(signal.SIGTERM, signal.default_int_handler)
