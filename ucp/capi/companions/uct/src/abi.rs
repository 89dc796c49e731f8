//! Those of libucp's C types that this library uses.
#![allow(non_camel_case_types, dead_code)]

#[macro_use]
#[path = "../../../src/abi/enums.rs"]
mod enums;

#[path = "../../../src/abi/resources.rs"]
mod resources;
#[path = "../../../src/abi/status.rs"]
mod status;
#[path = "../../../src/abi/sys_device.rs"]
mod sys_device;

pub use std::ffi::{c_char, c_uint, c_void};

pub use self::{resources::*, status::*, sys_device::*};
