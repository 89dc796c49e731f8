//! What has become of a port's address since the port was opened.
//!
//! A GID or a P_Key that moves to another entry of its table is followed. One that goes, like a new LID, makes the address
//! that peers hold stale. No table is read again before the device has reported a change.

use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::Options;
use super::port::Port;
use super::verbs::abi::IBV_PORT_ACTIVE;

impl Port {
    /// Where its GID is now, or else where that was.
    pub fn present_gid_index(&self) -> u8 {
        self.find_gid().unwrap_or(self.gid_index)
    }

    /// Where its P_Key is now, or `Unreachable` if its address is stale.
    pub fn present_pkey_index(&self) -> Result<u16> {
        self.check_address().map(|()| self.find_pkey().unwrap_or(self.pkey_index))
    }

    /// `Unreachable` if its address is stale.
    pub fn check_address(&self) -> Result<()> {
        self.staleness().map_or(Ok(()), |why| Err(Error::new(Status::Unreachable, why).context(&self.name)))
    }

    /// Why no packet gets through it now, if it is to blame.
    pub fn trouble(&self) -> Option<&'static str> {
        if self.is_up() { self.staleness() } else { Some("the local port is down") }
    }

    /// The port for a new interface: with a new address, if this one is stale and there is another.
    pub fn renewed(self: &Arc<Self>, options: &Options) -> Arc<Self> {
        let reopened = self.staleness().and_then(|_| Self::open(&self.device, self.number, options).ok());
        reopened.map_or_else(|| self.clone(), Arc::new)
    }

    fn staleness(&self) -> Option<&'static str> {
        if !self.device.has_changed() {
            return None;
        }
        let state = self.device.port(self.number).ok()?;
        if state.state == IBV_PORT_ACTIVE && state.lid != self.address.lid.get() {
            Some("the local port has a new LID; a new worker would use that")
        } else if self.address.global != 0 && self.find_gid().is_none() {
            Some("the local port has lost its GID; a new worker would choose another")
        } else if self.find_pkey().is_none() {
            Some("the local port has lost its P_Key; a new worker would choose another")
        } else {
            None
        }
    }

    fn find_gid(&self) -> Option<u8> {
        let holds = |&index: &u8| {
            let entry = self.device.gid(self.number, index);
            entry.is_some_and(|it| (it.gid.0, it.gid_type) == (self.address.gid, self.address.link.into()))
        };
        if !self.device.has_changed() || holds(&self.gid_index) {
            return Some(self.gid_index);
        }
        (0..=u8::MAX).take(self.device.port(self.number).ok()?.gid_tbl_len as usize).find(holds)
    }

    fn find_pkey(&self) -> Option<u16> {
        let holds = |&index: &u16| self.device.pkey(self.number, index) == Some(self.address.pkey.get());
        if !self.device.has_changed() || holds(&self.pkey_index) {
            return Some(self.pkey_index);
        }
        (0..self.device.port(self.number).ok()?.pkey_tbl_len).find(holds)
    }
}
