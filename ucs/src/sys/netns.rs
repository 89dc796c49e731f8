//! Network namespaces, which belong to threads: a socket is made in that of the thread that asks for it.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Error, Result};

/// A network namespace, which lasts for as long as this does.
#[derive(Debug)]
pub struct NetNamespace(File);

impl NetNamespace {
    /// That of the calling thread.
    ///
    /// # Errors
    /// Without `/proc`, or if the process is out of descriptors.
    pub fn current() -> Result<Self> {
        let file = File::open("/proc/thread-self/ns/net");
        file.map(Self).map_err(|cause| Error::os("cannot open a network namespace", cause))
    }

    /// Runs `body` with the calling thread in this namespace, and takes the thread back.
    ///
    /// # Errors
    /// If it may not go there or come back.
    pub fn visit<T>(&self, body: impl FnOnce() -> T) -> Result<T> {
        let home = Self::current()?;
        self.enter()?;
        let result = body();
        home.enter().map(|()| result)
    }

    fn enter(&self) -> Result<()> {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
            .map_err(|cause| Error::os("cannot enter a network namespace", cause))
    }
}
