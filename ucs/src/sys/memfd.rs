//! Unnamed shared memory.
