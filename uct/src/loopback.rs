//! From a worker to itself.

pub(crate) type LoopbackIface = crate::absent::Absent;
