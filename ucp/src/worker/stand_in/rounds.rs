//! The engine's side of standing in: rounds that run no code of the user's, and the worker's return.
//!
//! The stand-in takes no notice, so all that it has found waits for the worker, whose next progress counts it.

use std::time::{Duration, Instant};

use ucs::Result;
use uct::{Arm, Iface};

use crate::core::{MessageId, Notice};
use crate::proto::flow::credit;
use crate::worker::{Engine, sleep};

/// A deadline further off than this is for a transport's probes, which only a request under way has need of.
const NEAR: Duration = Duration::from_millis(100);

/// What an engine knows of its worker's absence.
#[derive(Default)]
pub(in crate::worker) struct Absence {
    /// How many of the notices have been looked at for active messages, which count against their senders meanwhile.
    counted: usize,
    /// How many of the notices are from before the worker's return, and how many messages had come before it left.
    pub early_notices: usize,
    arrivals_before: u64,
    /// Whether the worker may be asleep on its descriptor.
    pub is_armed: bool,
}

/// Standing in for the owner. [`Attended`](crate::raw::Attended) does this on a thread.
impl Engine {
    /// As [`progress`](Self::progress), but it runs no [`Pack`](crate::Pack) or [`Unpack`](crate::Unpack).
    /// Call [`come_back`](Self::come_back) before any other method.
    pub fn stand_in(&mut self) -> usize {
        if !std::mem::replace(&mut self.core.is_away, true) {
            self.ifaces.open.iter_mut().for_each(|iface| iface.transport.spare_core(true));
            self.matcher.payloads.shrink();
            if !self.has_early_notices() {
                self.absence.arrivals_before = self.matcher.posted.arrivals;
            }
        }
        let earlier = std::mem::take(&mut self.untold_events);
        let events = self.progress_from(0);
        self.untold_events += earlier + events;
        while let Some(notice) = self.core.notices().get(self.absence.counted) {
            if let Notice::ActiveMessage(message) = notice {
                let (from, len) = (message.endpoint(), message.arrived_len());
                credit::hold(&mut self.core, &mut self.matcher, from, len);
            }
            self.absence.counted += 1;
        }
        events
    }

    /// Does what [`stand_in`](Self::stand_in) has left for the owner, if anything.
    pub fn come_back(&mut self) {
        for position in 0..std::mem::take(&mut self.absence.counted) {
            if let Notice::ActiveMessage(message) = &self.core.notices()[position] {
                let (from, len) = (message.endpoint(), message.arrived_len());
                credit::unhold(&mut self.core, &mut self.matcher, from, len);
            }
        }
        self.ifaces.open.iter_mut().for_each(|iface| iface.transport.spare_core(false));
        self.core.come_back();
        self.settle();
        self.absence.early_notices = self.core.notices().len();
        self.note_other_work();
    }

    #[inline]
    fn has_early_notices(&self) -> bool {
        self.absence.early_notices > 0 && self.core.has_notices()
    }

    /// Whether the stand-in has taken a message in, and the user has yet to hear of what may have come before that.
    #[inline]
    pub(in crate::worker) fn is_out_of_turn(&mut self, message: MessageId) -> bool {
        self.has_early_notices()
            && self
                .matcher
                .unexpected
                .edit(message)
                .is_some_and(|(order, ..)| order > self.absence.arrivals_before)
    }

    /// Prepares the stand-in to sleep, and says until when. `None` if there is more to do first.
    pub(super) fn arm_for_stand_in(&mut self) -> Result<Option<Option<Instant>>> {
        if self.core.has_copies()
            || sleep::arm_transports(&mut self.ifaces, self.connections.cm.as_mut())? == Arm::Busy
        {
            return Ok(None);
        }
        let is_waiting = self.core.requests.len() > self.matcher.posted.len();
        let deadlines = self.ifaces.open.iter().filter_map(|iface| iface.transport.deadline());
        let needed = deadlines.filter(|&deadline| is_waiting || deadline < Instant::now() + NEAR);
        Ok(Some(needed.chain(self.core.deadline()).min()))
    }

    /// Wakes the worker if it may be asleep, since the stand-in has taken what would have done that.
    pub(super) fn wake_worker(&mut self) {
        if std::mem::take(&mut self.absence.is_armed) {
            self.sleep.iter().for_each(|sleep| sleep.waker().wake());
        }
    }
}
