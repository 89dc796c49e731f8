//! What the tests of rucx share.
//!
//! | Module | Gives a test |
//! |---|---|
//! | [`child`] | Part of itself in another process, with a channel to it |
//! | [`wait`] | Waits that end, and that leave the CPU to others |
//! | [`pattern`] | Seeded payloads |
//! | [`node`] | An interface with a record of its events, which checks them against the contracts of `uct` |
//! | [`netns`] | Network namespaces of its own, joined by veth pairs |
//! | [`cable`] | Soft-RoCE devices on a link that it can cut |
//! | [`cuda`](mod@cuda) | The CUDA driver or its double, and memory of each kind |
//! | [`host`] | Limits, capabilities and mounts of its own process, and a child's log |
//! | [`seccomp`] | A kernel that refuses some system calls |
//! | [`sysfs`] | Made-up hosts, with sockets, cards and GPUs |
//! | [`usage`] | Counts of descriptors, memory, mappings and allocations |
//! | [`transport`] | The device that each transport is tested on |

pub mod cable;
mod channel;
pub mod child;
pub mod cuda;
pub mod host;
pub mod netns;
pub mod node;
pub mod pattern;
pub mod seccomp;
pub mod sysfs;
pub mod transport;
pub mod usage;
pub mod wait;

pub use channel::{Channel, Wire};
pub use child::Child;
pub use node::Node;

/// Asserts that `text`, which is an error or a log, has each of `parts`.
#[track_caller]
pub fn assert_says(text: &impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
