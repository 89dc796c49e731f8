//! Shared memory between real processes: what the conformance suite cannot ask of every transport.
#![allow(unsafe_code)]

mod attach;
mod containers;
mod deaths;
mod launcher;
mod lending;
mod resources;
mod rig;
mod sleep;
mod split;
mod tactics;
mod writers;
