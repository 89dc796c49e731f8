//! A simulated interface and its endpoints: the checks at a post, and the events of a round.
#![allow(unsafe_code)]

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ucs::slots::SlotId;
use ucs::sys::poller::Signal;
use ucs::{Error, Result, Status};

use super::Network;
use super::end::{Item, State, Step};
use super::ending::BROKEN;
use super::transfer::{Buffer, OneSided, Work};
use super::world::{Node, World};
use crate::common::no_wakeup;
use crate::iface::check_greeting;
use crate::slot::check_commit;
use crate::{
    Arm, Atomic, Caps, Distance, Ep, EpId, Event, Features, Iface, IfaceParams, Local, Post, Remote, Slot,
    Token,
};

const ROUND_TIME: Duration = Duration::from_micros(1);
const ROUND_EVENTS: usize = 64;

pub(crate) struct SimIface {
    network: Network,
    node: SlotId,
    caps: Caps,
    signal: Option<Arc<Signal>>,
    /// How many more events this round may have; `None` between rounds.
    budget: Option<usize>,
    /// The last event, which the caller borrows.
    current: Option<Item>,
}

impl SimIface {
    pub(super) fn open(
        network: Network,
        (device, is_second): (usize, bool),
        params: &IfaceParams,
    ) -> Result<Self> {
        let signal = params.wakeup.then(Signal::new).transpose()?.map(Arc::new);
        let mut world = network.0.lock();
        let secret = world.random.u64(..);
        let node = world.nodes.insert(Node {
            device,
            is_second,
            rationing: params.rationing,
            secret,
            peer_timeout: params.peer_timeout,
            ..Node::default()
        });
        let profile = &world.devices[device].profile;
        let caps = Caps { device: profile.caps.device.clone(), ..profile.of(is_second).caps.clone() };
        drop(world);
        Ok(Self { network, node, caps, signal, budget: None, current: None })
    }

    /// What the interfaces that it reaches have in common.
    fn kind(&self) -> Vec<u8> {
        [self.caps.device.as_bytes(), &[self.caps.features.contains(Features::DATAGRAMS).into()]].concat()
    }

    /// The interface and the secret that `address` names.
    fn parse(&self, address: &[u8]) -> Result<(SlotId, u64)> {
        let Some((words, device)) = address.split_at_checked(3 * size_of::<u64>()) else {
            return Err(Error::new(Status::InvalidAddress, "not an address of a simulated interface"));
        };
        let [network, node, secret] = std::array::from_fn(|at| u64::from_le_bytes(words.as_chunks().0[at]));
        if network != self.network.0.lock().id || device != self.kind() {
            return Err(Error::new(Status::Unreachable, "another simulated network"));
        }
        Ok((SlotId::from_bits(node), secret))
    }
}

/// The next event of `node`, taking its endpoints in turn.
fn next_item(world: &mut World, node: SlotId) -> Option<Item> {
    loop {
        let id = world.nodes[node].ready.pop_front()?;
        let end = &mut world.ends[id];
        end.listed = false;
        let Some(item) = (!end.placing).then(|| end.items.pop_front()).flatten() else { continue };
        let (ep, closed) = (end.ep, end.state == State::Closed);
        if let (Item::Message(..), Some(sender)) = (&item, end.peer) {
            world.unload(sender);
        }
        if let Item::Ended(_, error) = item {
            world.nodes[node].eps.remove(ep.0);
            world.disown(id);
            return Some(Item::Ended(ep, error.filter(|_| !closed)));
        }
        if let Item::Silent(..) = item {
            world.watch_for_silence(id, 0.5);
        }
        world.list(id);
        if !(closed && matches!(item, Item::Message(..) | Item::Writable(_) | Item::Silent(..))) {
            return Some(item);
        }
    }
}

impl Iface for SimIface {
    type Ep<'a> = SimEp<'a>;

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn now(&self) -> std::time::Instant {
        static ORIGIN: std::sync::LazyLock<std::time::Instant> =
            std::sync::LazyLock::new(std::time::Instant::now);
        *ORIGIN + self.network.now()
    }

    fn address(&self) -> Vec<u8> {
        let world = self.network.0.lock();
        let words = [world.id, self.node.to_bits(), world.nodes[self.node].secret].map(u64::to_le_bytes);
        [words.as_flattened(), &self.kind()].concat()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        self.parse(address).map(|_| Distance::Subnet)
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        let (node, secret) = self.parse(address)?;
        let mut world = self.network.0.lock();
        check_greeting(greeting)?;
        if world.nodes[self.node].dead {
            return Err(Error::new(Status::Io, "the local interface was killed"));
        }
        let id = world.add_end(self.node, node);
        world.schedule_across(id, Step::Connect { node, secret, greeting: greeting.into() });
        Ok(world.ends[id].ep)
    }

    fn ep(&mut self, id: EpId) -> SimEp<'_> {
        SimEp { iface: self, ep: id }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.current = None;
        let mut world = self.network.0.lock();
        if world.frozen || world.devices[world.nodes[self.node].device].stopped.is_some() {
            return None;
        }
        let budget = self.budget.take().unwrap_or_else(|| {
            world.advance(ROUND_TIME);
            ROUND_EVENTS
        });
        let left = budget.checked_sub(1)?;
        let item = self.current.insert(next_item(&mut world, self.node)?);
        self.budget = Some(left);
        Some(match *item {
            Item::Message(ep, (ref bytes, head)) => {
                Event::Message { ep, data: &bytes[..head], rest: bytes.len() - head }
            }
            ref item => item.as_event(),
        })
    }

    fn peer(&self, id: EpId) -> Option<String> {
        let world = self.network.0.lock();
        let &end = world.nodes[self.node].eps.get(id.0)?;
        Some(format!("interface {}", world.ends[end].peer_node.index()))
    }

    fn arm(&mut self) -> Result<Arm> {
        let Some(signal) = &self.signal else {
            return Err(no_wakeup());
        };
        let mut world = self.network.0.lock();
        world.nodes[self.node].sleeper = None;
        signal.clear();
        // Virtual time passes during a sleep, up to the event that would end it.
        while world.nodes[self.node].ready.is_empty() {
            if !world.step(Duration::MAX) {
                world.nodes[self.node].sleeper = Some(signal.clone());
                return Ok(Arm::Armed);
            }
        }
        Ok(Arm::Busy)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.signal.as_ref().map(|signal| signal.as_fd())
    }
}

impl Drop for SimIface {
    fn drop(&mut self) {
        let mut world = self.network.0.lock();
        for (_, &id) in world.nodes.remove(self.node).unwrap_or_default().eps.iter() {
            world.abandon(id);
        }
    }
}

pub(crate) struct SimEp<'a> {
    iface: &'a mut SimIface,
    ep: EpId,
}

impl SimEp<'_> {
    /// The endpoint's end, unless it was closed or has ended.
    fn end(&self, world: &World) -> Result<SlotId, Status> {
        let id = world.nodes[self.iface.node].eps.get(self.ep.0).copied();
        id.filter(|&id| world.ends[id].state != State::Closed).ok_or(Status::NotConnected)
    }

    /// Checks that the device has `features`, and that `len` is within `limit`.
    fn allows(&self, features: Features, len: usize, limit: usize) -> Result<(), Status> {
        match self.iface.caps.features.contains(features) && limit > 0 {
            true if len <= limit => Ok(()),
            true => Err(Status::InvalidParam),
            false => Err(Status::Unsupported),
        }
    }

    /// Takes room for one post, if there is any.
    fn take_room(&self) -> Result<Option<SlotId>, Status> {
        let mut world = self.iface.network.0.lock();
        let id = self.end(&world)?;
        let (window, rate) = (world.profile(id).window, world.profile(id).full_rate);
        let has_room = world.ends[id].state == State::Open && world.ends[id].load < window;
        if has_room && !world.chance(rate) {
            world.ends[id].load += 1;
            return Ok(Some(id));
        }
        world.ends[id].blocked = true;
        if has_room {
            world.schedule_soon(id, Step::Wake);
        }
        Ok(None)
    }

    /// Posts what `work` makes, if there is room.
    fn post(&mut self, token: Token, work: impl FnOnce() -> Work) -> Result<Post, Status> {
        self.take_room()?.map_or(Ok(Post::Full), |id| self.post_into(id, work(), token))
    }

    /// Posts `work` into the room that was taken on the end `id`.
    fn post_into(&mut self, id: SlotId, work: Work, token: Token) -> Result<Post, Status> {
        let mut world = self.iface.network.0.lock();
        if world.ends[id].state != State::Open {
            // Another thread broke the link meanwhile, and `Ended` may be queued already.
            if token != Token::NONE {
                let items = &mut world.ends[id].items;
                let before_the_end = items.iter().take_while(|item| !matches!(item, Item::Ended(..))).count();
                items.insert(before_the_end, Item::Completed(token, Err(Status::ConnectionReset)));
                world.list(id);
            }
            return Ok(Post::InFlight);
        }
        world.post(id, work, token)
    }
}

/// The network is not locked while it is filled.
pub(crate) struct SimSlot<'a> {
    ep: SimEp<'a>,
    /// The end whose room it holds; `None` once it has been committed.
    end: Option<SlotId>,
    message: Vec<u8>,
    token: Token,
}

impl Slot for SimSlot<'_> {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.message
    }

    fn commit(mut self, len: usize) -> Post {
        check_commit(len, self.message.len());
        self.message.truncate(len);
        let end = self.end.take().expect("a slot is committed once");
        let work = Work::Send(mem::take(&mut self.message), None);
        self.ep.post_into(end, work, self.token).expect("a message that has room is taken")
    }
}

impl Drop for SimSlot<'_> {
    fn drop(&mut self) {
        if let Some(end) = self.end {
            self.ep.iface.network.0.lock().unload(end);
        }
    }
}

impl<'a> Ep for SimEp<'a> {
    type Slot = SimSlot<'a>;

    fn reserve(self, len: usize, token: Token) -> Result<Option<SimSlot<'a>>, Status> {
        self.allows(Features::empty(), len, self.iface.caps.max_send)?;
        // Not zeros, so that a byte that is left unwritten shows.
        Ok(self.take_room()?.map(|end| SimSlot { ep: self, end: Some(end), message: vec![0xa5; len], token }))
    }

    fn is_connected(&mut self) -> bool {
        let mut world = self.iface.network.0.lock();
        let Ok(id) = self.end(&world) else { return false };
        let end = &mut world.ends[id];
        end.blocked |= end.state == State::Connecting;
        end.state == State::Open
    }

    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        let len = header.len() + payload.spans().map(|span| span.len()).sum::<usize>();
        self.allows(Features::empty(), len, self.iface.caps.max_zcopy)?;
        self.allows(Features::empty(), header.len(), Caps::MAX_HEADER)?;
        // SAFETY: the caller keeps the payload readable until the completion, before which the work is dropped.
        self.post(token, || Work::Send(header.into(), Some(unsafe { Buffer::new(payload) })))
    }

    unsafe fn receive_rest(&mut self, target: Local<'_>, token: Token) -> Result<Post, Status> {
        self.allows(Features::PLACEMENT, 0, usize::MAX)?;
        let mut world = self.iface.network.0.lock();
        let id = self.end(&world)?;
        let body = match &mut self.iface.current {
            Some(Item::Message(ep, (bytes, head))) if *ep == self.ep && *head < bytes.len() => {
                bytes.split_off(*head)
            }
            _ => return Err(Status::InvalidParam),
        };
        // SAFETY: the caller keeps the target writable until the completion, before which the buffer is dropped.
        let target = unsafe { Buffer::new(target) };
        let rate = world.profile(id).in_flight_rate;
        if world.ends[id].broken.is_none() && !world.chance(rate) && target.place(&body).is_ok() {
            return Ok(Post::Done);
        }
        world.ends[id].placing = true;
        world.schedule_across(id, Step::Place(target, body, token));
        Ok(Post::InFlight)
    }

    unsafe fn put(&mut self, source: Local<'_>, target: Remote, token: Token) -> Result<Post, Status> {
        self.allows(Features::RMA, source.span.len(), self.iface.caps.max_rma)?;
        // SAFETY: the caller keeps the source readable until the completion, before which the work is dropped.
        self.post(token, || Work::OneSided(OneSided::Put(unsafe { Buffer::new(source) }), target))
    }

    unsafe fn get(&mut self, target: Local<'_>, source: Remote, token: Token) -> Result<Post, Status> {
        self.allows(Features::RMA, target.span.len(), self.iface.caps.max_rma)?;
        // SAFETY: the caller keeps the target writable until the completion, before which the work is dropped.
        self.post(token, || Work::OneSided(OneSided::Get(unsafe { Buffer::new(target) }), source))
    }

    fn atomic(&mut self, operation: Atomic, target: Remote, token: Token) -> Result<Post, Status> {
        self.allows(Features::ATOMIC, 0, usize::MAX)?;
        if !target.address.is_multiple_of(mem::align_of::<u64>() as u64) {
            return Err(Status::InvalidParam);
        }
        self.post(token, || Work::OneSided(OneSided::Atomic(operation), target))
    }

    fn fence(&mut self) {
        let mut world = self.iface.network.0.lock();
        if let Ok(id) = self.end(&world) {
            world.ends[id].fence();
        }
    }

    fn flush(&mut self, token: Token) -> Result<Post, Status> {
        self.post(token, || Work::Flush)
    }

    fn close(&mut self) {
        let mut world = self.iface.network.0.lock();
        if let Ok(id) = self.end(&world) {
            world.close(id);
        }
    }

    fn sever(&mut self) {
        let mut world = self.iface.network.0.lock();
        if let Ok(id) = self.end(&world) {
            world.break_link(id, BROKEN);
            world.close(id);
        }
    }
}
