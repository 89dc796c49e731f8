//! A worker's table of active-message handlers.

use ucp::raw::ActiveMessage;
use ucs::Status;

use crate::abi::*;

#[derive(Clone, Copy)]
pub enum Handler {
    Newer(
        unsafe extern "C-unwind" fn(
            *mut c_void,
            *const c_void,
            usize,
            *mut c_void,
            usize,
            *const ucp_am_recv_param_t,
        ) -> ucs_status_t,
    ),
    Older(unsafe extern "C-unwind" fn(*mut c_void, *mut c_void, usize, ucp_ep_h, c_uint) -> ucs_status_t),
}

/// A handler and its argument.
pub type Entry = (Handler, *mut c_void);

#[derive(Default)]
pub struct Handlers {
    /// Each id's entry.
    entries: Vec<Option<Entry>>,
    /// The next message, if there was no memory to deliver it with.
    pub stalled: Option<ActiveMessage>,
    /// Whether the log has said that memory is short.
    pub has_warned: bool,
}

impl Handlers {
    pub fn get(&self, id: u16) -> Option<Entry> {
        *self.entries.get(usize::from(id))?
    }

    pub fn set(&mut self, id: u16, handler: Option<Handler>, arg: *mut c_void) -> Result<(), Status> {
        let (id, entries) = (usize::from(id), &mut self.entries);
        entries.try_reserve((id + 1).saturating_sub(entries.len())).map_err(|_| Status::NoMemory)?;
        entries.resize(entries.len().max(id + 1), None);
        entries[id] = handler.map(|handler| (handler, arg));
        Ok(())
    }
}
