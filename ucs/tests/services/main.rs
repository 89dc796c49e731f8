//! Tests of ucs through its public API.
#![allow(unsafe_code)]

mod blocks;
mod config;
mod log;
mod mem;
mod rcache;
mod support;
