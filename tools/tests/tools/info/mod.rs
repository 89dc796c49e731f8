//! `ucx_info`.

mod config;
mod doctor;
mod flags;
