//! The protocol on a virtual network and virtual time.

mod allocator;
mod chaos;
mod closing;
mod fabric;
mod handshake;
mod liveness;
mod memory;
mod recovery;
mod scale;
mod sending;
mod world;
