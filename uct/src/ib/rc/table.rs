//! All the endpoints of an interface, found by id or by queue pair, and serviced only when they ask to be.
//!
//! A queue pair outlives its endpoint until the receive buffers that it took are back, since destroying it
//! would throw their completions away.

use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use ucs::Error;
use ucs::slots::{SlotId, Slots};

use super::dispatcher::{Dispatcher, Established, Mail};
use super::endpoint::{Endpoint, Link, Outcome, Phase};
use super::exit::SharedQp;
use super::send_queue::SendQueue;
use super::sender::Class;
use super::work_lists::Common;
use crate::EpId;
use crate::common::Notice;
use crate::ib::completions::Completions;

/// Ticks after which a queue pair is taken to be drained, on devices that do not say.
const TICKS_TO_DRAIN: u8 = 2;

/// The queue pairs come first, so that they are destroyed before the buffers that they use.
pub(super) struct Table {
    pub endpoints: Slots<Endpoint>,
    /// Queue pairs of ended endpoints that may still hold a receive buffer, with their age in ticks.
    draining: HashMap<u32, (Arc<SharedQp>, u8)>,
    /// Those whose last completions are in the queue. They go once it has been found empty.
    drained: Vec<Arc<SharedQp>>,
    /// The slot of each queue pair's endpoint.
    by_qp: HashMap<u32, u32>,
    /// The entry of `by_qp` that was found last.
    recent: Option<(u32, SlotId)>,
    pub common: Common,
    /// Why nothing works any more.
    pub broken: Option<Error>,
    pub dispatcher: Arc<Dispatcher>,
}

impl Table {
    pub fn new(common: Common, dispatcher: Arc<Dispatcher>) -> Self {
        let (endpoints, draining, drained, by_qp) = Default::default();
        Self { endpoints, draining, drained, by_qp, recent: None, common, broken: None, dispatcher }
    }

    /// Whether anything needs ticks.
    pub fn is_idle(&self) -> bool {
        self.endpoints.is_empty() && self.draining.is_empty() && self.drained.is_empty()
    }

    /// The endpoint of queue pair `qp`, even if its mail has not been read yet.
    #[inline]
    pub fn find(&mut self, qp: u32) -> Option<SlotId> {
        if self.recent.is_none_or(|(recent, _)| recent != qp) {
            let found = look_up(&self.by_qp, &self.endpoints, qp).or_else(|| {
                self.read_mail();
                look_up(&self.by_qp, &self.endpoints, qp)
            });
            self.recent = found.map(|id| (qp, id));
        }
        self.recent.map(|(_, id)| id)
    }

    #[cold]
    pub fn read_mail(&mut self) {
        while let Some(mail) = self.dispatcher.mailbox.take() {
            self.read(mail);
        }
        if self.broken.is_some() {
            self.end_all();
        }
    }

    /// Whether there is memory for one more endpoint.
    pub fn reserve(&mut self) -> bool {
        let (all, Common { sender, lists, .. }) = (self.endpoints.len() + 1, &mut self.common);
        self.endpoints.try_reserve(1)
            && self.by_qp.try_reserve(all.saturating_sub(self.by_qp.len())).is_ok()
            && lists.due.try_reserve(all).is_ok()
            && sender.reserve_completion()
    }

    fn discard(&self, Established { qp, credits }: Established) {
        self.common.receives.release(credits.window());
        self.dispatcher.destroy(qp);
    }

    fn read(&mut self, mail: Mail) {
        if matches!(mail, Mail::Accepted(..))
            && !self.reserve()
            && let Mail::Accepted(established, ..) = mail
        {
            ucs::warn!("{} has no memory for a new connection, and drops it", self.common.port.name);
            return self.discard(established);
        }
        let Self { endpoints, by_qp, common, .. } = self;
        match mail {
            Mail::Connected(id, outcome) => {
                match (endpoints.get_mut(id).filter(|ep| ep.phase != Phase::Over), outcome) {
                    (Some(ep), Ok(established)) => {
                        by_qp.insert(established.qp.qp.number, id.index() as u32);
                        ep.link = Some(established.into());
                        ep.open(&mut common.lists);
                    }
                    (Some(ep), Err(error)) => {
                        ep.blame(error, true);
                        self.end(id);
                    }
                    (None, Ok(established)) => self.discard(established),
                    (None, Err(_)) => {}
                }
            }
            Mail::Accepted(established, peer, greeting) => {
                let id = endpoints.next_id();
                by_qp.insert(established.qp.qp.number, id.index() as u32);
                endpoints.insert(Endpoint::new(id, peer, Phase::Accepting, Some(established.into())));
                common.sender.events.push(Notice::Accepted(EpId(id), greeting));
            }
            Mail::Ready(qp) => {
                if let Some(id) = look_up(by_qp, endpoints, qp) {
                    endpoints[id].open(&mut common.lists);
                }
            }
            Mail::Failed(qp, why) => {
                if let Some(id) = look_up(by_qp, endpoints, qp) {
                    endpoints[id].fail_because(why, false, common);
                }
            }
            Mail::Drained(qp) => {
                if let Some(id) = look_up(by_qp, endpoints, qp) {
                    endpoints[id].drained = true;
                    endpoints[id].fail_because("the queue pair went into the error state", false, common);
                }
                self.drained.extend(self.draining.remove(&qp).map(|(qp, _)| qp));
            }
            Mail::Broken(error) => _ = self.broken.get_or_insert(error),
        }
    }

    /// Ends every endpoint, without help from the device, because the interface is broken.
    pub fn end_all(&mut self) {
        let Some(error) = self.broken.clone() else { return };
        let ids: Vec<_> =
            self.endpoints.iter().filter(|(_, ep)| ep.phase != Phase::Over).map(|(id, _)| id).collect();
        for id in ids {
            self.endpoints[id].blame_interface(&error, &self.common.port);
            self.end(id);
        }
    }

    /// Takes an endpoint's queue pair away, fails what is left of its posts, and announces its end.
    pub fn end(&mut self, id: SlotId) {
        let (ep, sender) = (&mut self.endpoints[id], &mut self.common.sender);
        let (status, phase) = (ep.failure_status(), std::mem::replace(&mut ep.phase, Phase::Over));
        if let Some(Link { mut queue, credits }) = ep.link.take() {
            queue.drop_chain(status, sender);
            let SendQueue { shared: qp, mut requests, .. } = queue;
            let number = qp.qp.number;
            self.by_qp.remove(&number);
            self.recent = None;
            self.common.receives.release(credits.window());
            if phase != (Phase::Halted { marked: true }) || !requests.is_empty() {
                self.dispatcher.destroy(qp);
                requests.abandon(status, sender);
            } else if self.drained.try_reserve(self.draining.len() + 1).is_err()
                || self.draining.try_reserve(1).is_err()
            {
                // That may cost a receive buffer, and no message.
                self.dispatcher.destroy(qp);
            } else if ep.drained {
                self.drained.push(qp);
            } else {
                self.draining.insert(number, (qp, 0));
            }
        }
        sender.events.push(Notice::Ended(EpId(id), ep.verdict()));
    }

    /// Whether [`work`](Self::work) has something to do now.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.common.lists.due.is_empty() || self.can_feed(Class::Control) || self.can_feed(Class::User)
    }

    #[inline]
    fn can_feed(&self, class: Class) -> bool {
        let Common { sender, lists, .. } = &self.common;
        !lists.starved[class as usize].is_empty()
            && sender.has_room(class)
            && (class == Class::Control || sender.pool.can_take())
    }

    /// Services the endpoints that are due, and the next few that were starved.
    pub fn work(&mut self) {
        for class in [Class::Control, Class::User] {
            for _ in 0..Completions::BATCH {
                if self.can_feed(class)
                    && let Some(id) = self.common.lists.starved[class as usize].pop_front()
                    && let Some(ep) = self.endpoints.get_mut(id)
                {
                    ep.listing.starved[class as usize] = false;
                    self.service(id);
                }
            }
        }
        while let Some(id) = self.common.lists.due.pop() {
            if let Some(ep) = self.endpoints.get_mut(id) {
                ep.listing.due = false;
                self.service(id);
            }
        }
    }

    pub fn service(&mut self, id: SlotId) {
        match self.endpoints[id].service(&mut self.common) {
            Outcome::Nothing => {}
            Outcome::Writable => self.common.sender.events.push(Notice::Writable(EpId(id))),
            Outcome::Over => self.end(id),
        }
    }

    /// Asks for credits back, once peers have run out often enough to pay for a look at every endpoint.
    #[inline]
    pub fn rebalance_if_due(&mut self) {
        if self.common.hunger.count > 4 * self.endpoints.len() + 64 {
            let window = std::mem::take(&mut self.common.hunger).window;
            self.endpoints.iter_mut().for_each(|(_, ep)| ep.trim(window, &mut self.common.lists));
        }
    }

    /// Halts the endpoints whose peers said goodbye long enough ago.
    pub fn finish_parting(&mut self, now: Instant) {
        while let Some(&(time, id)) = self.common.lists.parting.front() {
            match self.endpoints.get_mut(id).filter(|ep| ep.phase == Phase::Parting) {
                Some(_) if time > now => return,
                Some(ep) => ep.halt(&mut self.common),
                None => {}
            }
            self.common.lists.parting.pop_front();
        }
    }

    pub fn tick(&mut self) {
        self.endpoints.iter_mut().for_each(|(_, ep)| ep.tick(&mut self.common.lists));
        let old = self.draining.extract_if(|_, (_, age)| {
            *age += 1;
            *age >= TICKS_TO_DRAIN
        });
        self.drained.extend(old.map(|(_, (qp, _))| qp));
    }

    /// Destroys the drained queue pairs. Call it when the completion queue has just been emptied.
    #[inline]
    pub fn destroy_drained(&mut self) {
        while let Some(qp) = self.drained.pop() {
            self.dispatcher.destroy(qp);
        }
    }
}

fn look_up(by_qp: &HashMap<u32, u32>, endpoints: &Slots<Endpoint>, qp: u32) -> Option<SlotId> {
    endpoints.id_at(*by_qp.get(&qp)? as usize)
}
