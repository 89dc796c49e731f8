//! The shape of the code, read from its sources: imports point down, `unsafe` stays in its modules, and each type of
//! the public API has a name.

mod imports;
mod names;
mod source;
mod unsafety;

/// The modules of the engine that is being replaced. They may import each other, and `raw`.
const OLD_ENGINE: &[&str] =
    &["am", "chains", "context", "data", "engine", "mem", "proto", "rma", "stream", "tag", "wire", "wireup"];
