//! Shared memory.

pub(crate) type ShmIface = crate::absent::Absent;
