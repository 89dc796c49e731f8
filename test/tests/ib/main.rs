//! What is particular to InfiniBand and RoCE. The `guest` modules run on Soft-RoCE, and the others on the fake.
#![allow(unsafe_code)]

mod addressing;
mod changes;
mod faults;
mod flow;
mod guest_links;
mod guest_memory;
mod guest_peers;
mod handshakes;
mod linking;
mod neighbours;
mod pages;
mod registration;
mod rig;
mod vendors;
