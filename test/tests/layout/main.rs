//! The shape of the code, read from its sources: imports point down, `unsafe` stays in its modules, and each type of
//! the public API has a name.

mod imports;
mod names;
mod source;
mod unsafety;
