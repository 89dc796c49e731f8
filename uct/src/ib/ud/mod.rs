//! Reliable datagrams.

pub(crate) type UdIface = crate::absent::Absent;
