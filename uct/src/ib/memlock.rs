//! The limit on locked memory, which is what most failed registrations run into. It is warned of once.

use std::sync::Once;

use rustix::process::{Resource, getrlimit};
use ucs::{Error, Status};

/// Adds the remedy to a registration's final failure, if the limit may be its cause.
pub(super) fn explain(error: Error) -> Error {
    // With a limit of 0 the kernel answers `EPERM`.
    let refused = matches!(error.vendor_code() as i32, libc::ENOMEM | libc::EPERM);
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| refused) else { return error };
    let remedy = format!("only {} KiB may be locked; raise `ulimit -l`", limit / 1024);
    static WARNING: Once = Once::new();
    WARNING.call_once(|| tracing::warn!("{error}: {remedy}. Until then, transfers may be slower or fail"));
    Error::new(Status::NoMemory, format!("{error}: {remedy}")).with_vendor_code(error.vendor_code())
}
