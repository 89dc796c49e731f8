//! InfiniBand and RoCE.

pub(crate) mod rc;
pub(crate) mod ud;
