//! Values that both programs take on their command lines. Each error is worded to follow the flag's name.

use ucp::{MemoryType, Transport};
use ucs::config::Value;

/// The one transport that `name` stands for in `UCX_TLS`, as `posix` does for shared memory.
pub fn transport_named(name: &str) -> Result<Transport, String> {
    let tls = uct::setup::Tls::parse(name);
    let allowed = |transport: &&Transport| tls.as_ref().is_some_and(|tls| tls.allows(**transport));
    match Transport::REAL.iter().filter(allowed).collect::<Vec<_>>()[..] {
        [&only] => Ok(only),
        _ => {
            let names: Vec<_> = Transport::REAL.iter().map(|transport| transport.name()).collect();
            Err(format!("it takes one transport: {}", names.join(", ")))
        }
    }
}

/// A number of bytes in the syntax of the library's options, such as `8k`.
pub fn bytes(text: &str) -> Result<usize, String> {
    let size = ucs::config::Size::parse(text.trim()).filter(|size| size.0 <= isize::MAX as usize);
    size.map(|size| size.0).ok_or_else(|| format!("{text:?} is not a size such as 512, 8k or 2m"))
}

/// A type of memory by its name in UCX.
pub fn memory_type(text: &str) -> Result<MemoryType, String> {
    MemoryType::named(text.trim()).ok_or_else(|| "rucx has host, cuda and cuda-managed memory".into())
}
