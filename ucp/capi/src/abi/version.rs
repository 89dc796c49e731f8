//! The version of UCX whose API this is.

use super::*;

/// The major version.
pub const UCP_API_MAJOR: c_uint = 1;
/// The minor version.
pub const UCP_API_MINOR: c_uint = 22;
/// Where `UCP_VERSION` puts the major version.
pub const UCP_VERSION_MAJOR_SHIFT: c_uint = 24;
/// Where `UCP_VERSION` puts the minor version.
pub const UCP_VERSION_MINOR_SHIFT: c_uint = 16;
