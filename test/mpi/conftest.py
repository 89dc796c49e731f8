"""Has pytest explain a failed assertion in the shared modules as it does in a test."""

import pytest

pytest.register_assert_rewrite("harness", "mpi4py_suite")
