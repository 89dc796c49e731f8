//! TCP.

pub(crate) type TcpIface = crate::absent::Absent;
