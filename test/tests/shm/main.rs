//! Shared memory between real processes: what the conformance suite cannot ask of every transport.
#![allow(unsafe_code)]

mod attach;
mod cold;
mod deaths;
mod launcher;
mod resources;
mod rig;
mod sleep;
mod split;
mod strays;
mod tactics;
