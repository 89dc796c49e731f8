//! How a message's bytes get across: at once, or once they are asked for.

pub(crate) mod assembly;
pub(crate) mod cost;
pub(crate) mod credit;
pub(crate) mod eager;
pub(crate) mod meter;
pub(crate) mod pieces;
pub(crate) mod replay;
pub(crate) mod rndv;
pub(crate) mod stall;
pub(crate) mod stripe;
pub(crate) mod transfer;
