//! The types and constants of the C API, under their C names and with the layouts of UCX 1.22.
//!
//! The headers under `include/` are generated from these files, doc comments included, and
//! `tests/headers` holds them against UCX's own. A client built for an older UCX passes shorter structs,
//! so a struct with a field mask is only ever reached through a raw pointer, one field at a time.
#![allow(non_camel_case_types, dead_code)]

/// Declares C enumerations as an integer type and constants, because C may pass any value.
///
/// One whose name ends in `_t` is a C type, and its `repr` has that type's size. Any other only
/// groups constants, and its `repr` is the type of the field that holds them.
macro_rules! c_enums {
    ($(
        $(#[doc = $doc:literal])* #[repr($repr:ty)]
        enum $name:ident { $($(#[doc = $item_doc:literal])* $item:ident = $value:expr),* $(,)? }
    )*) => {$(
        $(#[doc = $doc])*
        pub type $name = $repr;
        $($(#[doc = $item_doc])* pub const $item: $repr = $value;)*
    )*};
}

mod am;
mod atomic;
mod base;
mod context;
mod cpu_set;
mod datatype;
mod endpoint;
mod handles;
mod listener;
mod memory;
mod memory_type;
mod request;
mod status;
mod thread_mode;
mod ucm;
mod version;
mod worker;

pub use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

pub use libc::{FILE, sockaddr, sockaddr_storage, socklen_t};

pub use self::{
    am::*, atomic::*, base::*, context::*, cpu_set::*, datatype::*, endpoint::*, handles::*, listener::*,
    memory::*, memory_type::*, request::*, status::*, thread_mode::*, version::*, worker::*,
};
