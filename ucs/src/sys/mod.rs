//! What rucx asks of Linux, behind owning types.

pub mod background;
pub mod cancel;
pub mod cma;
pub mod exit;
pub mod fork;
pub mod host;
pub(crate) mod image;
pub mod keeper;
pub mod launcher;
pub(crate) mod maps;
pub mod memfd;
pub(crate) mod netns;
pub mod numa;
pub(crate) mod output;
pub mod pidfd;
pub mod poller;
pub mod segment;
pub mod topology;
pub(crate) mod uffd;
pub mod visitors;
