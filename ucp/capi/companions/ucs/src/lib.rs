//! `libucs.so.0`.
