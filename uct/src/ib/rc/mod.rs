//! Reliable connections.

pub(crate) type RcIface = crate::absent::Absent;
