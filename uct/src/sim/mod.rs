//! A simulated network.

pub(crate) type SimIface = crate::absent::Absent;
