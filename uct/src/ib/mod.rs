//! InfiniBand and RoCE, through libibverbs.

mod address;
mod buffers;
mod changes;
mod completions;
mod datagram;
mod domain;
mod exit;
#[cfg(feature = "sim")]
pub mod fake;
mod framing;
pub(crate) mod gpu_direct;
mod memlock;
mod options;
mod pin;
mod port;
pub(crate) mod rc;
mod registrar;
mod resolver;
pub(crate) mod ud;
mod verbs;

use std::sync::Arc;

use ucs::Result;

pub use self::options::{OnDemand, Options, PathMtu, RoceVersion};
pub use self::rc::{Handshake, Options as RcOptions};
pub use self::ud::Options as UdOptions;
use crate::{Md, Transport};

/// A domain for each of this machine's devices that has a wanted resource.
pub(crate) fn domains(
    options: &Options,
    wanted: &dyn Fn(Transport, &str) -> bool,
) -> Result<Vec<Arc<dyn Md>>> {
    domain::open_all(&verbs::Installed::system(options.fork_init)?, options, wanted)
}
