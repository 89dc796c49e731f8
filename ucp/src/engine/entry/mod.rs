//! The engine's posts. Each only picks a path, and hands over to the protocol that it belongs to.

pub(super) mod endpoints;
mod messages;
mod one_sided;
mod returns;
