//! Protocols of rucx.
