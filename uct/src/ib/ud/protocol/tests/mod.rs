//! The protocol on a virtual network and virtual time.

mod chaos;
mod closing;
mod fabric;
mod handshake;
mod liveness;
mod recovery;
mod scale;
mod sending;
mod world;
