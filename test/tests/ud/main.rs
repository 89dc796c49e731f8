//! What `ud_verbs` does beyond the contracts: on the strict fake of verbs, and on Soft-RoCE in the guest.
#![allow(unsafe_code)]

mod fake;
mod guest;
mod rig;
