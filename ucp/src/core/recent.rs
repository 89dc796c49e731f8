//! The endpoints that have been used since the worker's last flush, and since its last fence.
//!
//! Neither of those calls then has to look at an endpoint that is idle.

use super::EndpointId;

bitflags::bitflags! {
    /// What is left over from an endpoint's last use. A use sets them all.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Marks: u8 {
        /// Its lane has not been asked to flush since, or has failed to.
        const UNCONFIRMED = 1;
        /// It is in [`Recent::unflushed`].
        const UNFLUSHED = 1 << 1;
        /// It is in [`Recent::unfenced`].
        const UNFENCED = 1 << 2;
    }
}

/// Each list may name endpoints that have gone.
#[derive(Default)]
pub(super) struct Recent {
    pub unflushed: Vec<EndpointId>,
    pub unfenced: Vec<EndpointId>,
}

impl Recent {
    /// Lists an endpoint that had only `marks`.
    pub fn add(&mut self, id: EndpointId, marks: Marks) {
        for (list, mark) in [(&mut self.unflushed, Marks::UNFLUSHED), (&mut self.unfenced, Marks::UNFENCED)] {
            if !marks.contains(mark) {
                list.push(id);
            }
        }
    }

    /// Drops the endpoints that have gone from a list that is twice as long as the `live` ones could make it.
    pub fn prune(&mut self, live: usize, is_live: impl Fn(EndpointId) -> bool) {
        for list in [&mut self.unflushed, &mut self.unfenced] {
            if list.len() > 2 * live {
                list.retain(|&id| is_live(id));
            }
        }
    }
}
