//! A stream's posted receives, and the bytes that receives have given back.

mod receives;
mod returned;

pub(crate) use receives::{Receive, Receives};
pub(crate) use returned::Returned;
