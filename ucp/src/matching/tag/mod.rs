//! Tagged receives and messages, each in the order in which they match.

mod groups;
mod headroom;
mod indices;
mod line;
mod payloads;
mod posted;
mod unexpected;

pub(crate) use headroom::Headroom;
pub(crate) use payloads::Payloads;
pub(crate) use posted::{Plain, PostedReceives, Receive};
pub(crate) use unexpected::{Arrival, Body, Unexpected};

/// How many entries a search looks at before it turns to an index.
const SCAN_LIMIT: usize = 8;
