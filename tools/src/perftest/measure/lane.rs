//! What the measuring loops need of a layer: one thread's connection to its counterpart.

use serde::{Deserialize, Serialize};
use ucs::Result;

use super::stock::Stock;
use crate::perftest::catalog::Op;

/// What the counterpart needs in order to connect, and to reach the inbox.
#[derive(Serialize, Deserialize)]
pub struct Card {
    pub address: Vec<u8>,
    /// Empty in tests of messages.
    pub key: Vec<u8>,
}

/// The way that a test's operations took.
pub struct Route {
    pub transport: String,
    pub device: String,
    pub protocol: String,
    /// How many calls took the worker's lock.
    pub locked_calls: u64,
}

pub trait Lane: Send {
    fn card(&self) -> Result<Card>;

    /// Starts to connect. It does not wait for the counterpart.
    fn connect(&mut self, card: &Card) -> Result<()>;

    fn stock(&mut self) -> &mut Stock;

    /// Starts `op` on the buffers of iteration `sequence`, unless it answers that there is no room.
    fn start(&mut self, op: Op, sequence: u64) -> Result<bool>;

    /// Starts a flush, unless it answers that there is no room.
    fn flush(&mut self) -> Result<bool>;

    /// Posts as many of the receives for the first `count` messages as there is room for.
    fn expect(&mut self, count: u64) -> Result<()>;

    /// Polls once, and says whether anything happened.
    fn progress(&mut self) -> Result<bool>;

    /// Sleeps until there may be something to poll, but only briefly.
    fn sleep(&mut self) -> Result<()>;

    fn route(&self) -> Route;
}
