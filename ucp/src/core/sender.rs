//! Posting on a lane: what a protocol's step is given, and the loop that empties the lane's queues.

use std::time::Instant;

use ucs::mem::Copier;
use ucs::{Error, Status};
use uct::{AnyEp, Ep, EpId, Iface as _, Post, Slot, Token};

use super::{
    ANSWER, Core, Endpoint, EndpointId, Entry, Flags, Iface, IfaceInfo, Ifaces, Lane, LaneId, Owner, Phase,
    Queue, Request, RequestId, State, order_direct_accesses, send_control,
};
use crate::dt::Buffer;
use crate::wire::{Encoded, Header};

/// How far an entry of a queue got.
pub(crate) enum Step {
    /// It is over, and its hold is to be dropped with this result.
    Over(Result<(), Status>),
    /// It has more to send, and can go on at once.
    More,
    /// It cannot go on until the endpoint is woken.
    Stuck,
    /// It is among the user's requests, and is to wait where later ones can pass it.
    Aside,
}

/// One lane of one endpoint, with its transport at hand.
pub(crate) struct Sender<'a> {
    pub core: &'a mut Core,
    pub to: EndpointId,
    /// The queue whose entry is running.
    pub queue: Queue,
    /// Of the lane's interface.
    pub info: &'a IfaceInfo,
    /// Of every interface.
    pub infos: &'a [IfaceInfo],
    ifaces: &'a mut [Iface],
    /// The lane's, in its table.
    position: usize,
    transport: (u8, EpId),
}

impl<'a> Sender<'a> {
    /// For the message lane of an endpoint that has one.
    #[inline]
    pub fn new(core: &'a mut Core, ifaces: &'a mut Ifaces, to: EndpointId) -> Self {
        let Lane { iface, ep, .. } = core.endpoints[to].lanes[0];
        let (infos, ifaces) = (&ifaces.infos[..], &mut ifaces.open[..]);
        let info = &infos[usize::from(iface)];
        Self { core, to, queue: Queue::Ordered, info, infos, ifaces, position: 0, transport: (iface, ep) }
    }

    fn turn_to(&mut self, position: usize) {
        let Lane { iface, ep, .. } = self.endpoint().lanes[position];
        (self.position, self.transport, self.info) = (position, (iface, ep), &self.infos[usize::from(iface)]);
    }

    #[inline]
    pub fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.core.endpoints[self.to]
    }

    #[inline]
    pub fn lane(&mut self) -> &mut Lane {
        &mut self.core.endpoints[self.to].lanes[self.position]
    }

    /// Whether this is the lane that `id` names.
    #[inline]
    pub fn is_on(&mut self, id: LaneId) -> bool {
        self.endpoint().lanes.position(id) == Some(self.position)
    }

    #[inline]
    pub fn request(&mut self, id: RequestId) -> &mut Request {
        &mut self.core.requests[id]
    }

    /// The transport's end of the lane.
    #[inline]
    pub fn ep(&mut self) -> AnyEp<'_> {
        Iface::ep(self.ifaces, self.transport)
    }

    /// Stops the peer's direct accesses through any of the endpoint's lanes, and says whether none is under way.
    pub fn shut_out(&mut self) -> bool {
        let lanes = self.core.endpoints[self.to].lanes.live();
        lanes.filter(|lane| !Iface::ep(self.ifaces, (lane.iface, lane.ep)).revoke()).count() == 0
    }

    pub fn now(&self) -> Instant {
        self.ifaces[0].transport.now()
    }

    /// Makes a put, a get, an atomic operation or a flush for a request. A post that was taken is over as a step.
    #[inline]
    pub fn post(
        &mut self,
        id: RequestId,
        post: impl FnOnce(AnyEp<'_>, &mut Buffer, Token) -> Result<Post, Status>,
    ) -> Step {
        let post = post(Iface::ep(self.ifaces, self.transport), &mut self.core.requests[id].data, id.token());
        self.posted(id, post)
    }

    /// As [`post`](Self::post), for a message that the transport reads in place.
    pub fn send_zcopy(&mut self, id: RequestId, header: &[u8], len: usize) -> Step {
        let step = self.post(id, |ep, data, token| data.send_zcopy(ep, header, len, token));
        self.sent(step)
    }

    /// As [`post`](Self::post), for a message that `pack` writes into at most `max_len` bytes. It is given the
    /// copier that the transport prefers, and the request unless `id` is none.
    #[inline]
    pub fn send(
        &mut self,
        id: RequestId,
        max_len: usize,
        pack: impl FnOnce(&mut [u8], Option<Copier>, Option<&mut Request>) -> usize,
    ) -> Step {
        let (lane, request) =
            (&mut self.core.endpoints[self.to].lanes[self.position], self.core.requests.get_mut(id));
        let post = lane.reserve(self.ifaces, max_len, id.token()).map(|room| {
            let Some((mut slot, front)) = room else { return Post::Full };
            let copier = slot.copier();
            let len = pack(&mut slot.bytes()[front..], copier, request);
            lane.commit(slot, front + len)
        });
        let step = self.posted(id, post);
        self.sent(step)
    }

    /// Sends `header` and then each of `parts`, as one message.
    pub fn say<H: Header>(&mut self, id: RequestId, header: H, parts: &[&[u8]]) -> Step {
        let len = H::LEN + parts.iter().map(|part| part.len()).sum::<usize>();
        self.send(id, len, |out, _, _| {
            let mut room = header.write(out);
            for part in parts.iter().filter(|part| !part.is_empty()) {
                room.split_off_mut(..part.len()).expect("room for each part").copy_from_slice(part);
            }
            len
        })
    }

    /// Sends a control message.
    #[inline]
    pub fn tell(&mut self, id: RequestId, message: &Encoded) -> Step {
        if self.position == 0 && send_control(&self.core.endpoints[self.to], self.ifaces, message) {
            return self.posted(id, Ok(Post::Done));
        }
        self.send(id, message.len(), |out, _, _| {
            out.copy_from_slice(message);
            message.len()
        })
    }

    #[inline]
    fn posted(&mut self, id: RequestId, post: Result<Post, Status>) -> Step {
        match (post, self.core.requests.get_mut(id)) {
            (Ok(Post::Full) | Err(Status::NotConnected), _) => return Step::Stuck,
            (Err(status), _) => return Step::Over(Err(status)),
            (Ok(post), Some(request)) => {
                (request.is_unsent, request.holds) =
                    (false, request.holds + u32::from(post == Post::InFlight));
            }
            (Ok(post), None) => self.core.has_held_back |= post == Post::InFlight,
        }
        self.core.endpoints.touch(self.to);
        self.core.work_done = self.core.work_done.wrapping_add(ANSWER);
        Step::Over(Ok(()))
    }

    /// The peer would miss a message that is refused, so that ends the endpoint.
    #[inline]
    fn sent(&mut self, step: Step) -> Step {
        let Step::Over(Err(status)) = step else { return step };
        let doing = format!("cannot send to {}", self.endpoint().peer);
        self.core.give_up(self.to, Error::from(status).context(doing));
        Step::Stuck
    }

    /// Has `post` make one post for a new child of the request `id`, which keeps `data` for just that.
    pub fn post_by_child(
        &mut self,
        id: RequestId,
        data: Buffer,
        post: impl FnOnce(&mut Self, RequestId) -> Step,
    ) -> Step {
        self.request(id).hold();
        let lane = self.request(id).lane;
        let child = self.core.add(self.to, Request::new(Owner::Parent(id), data).on(lane));
        let step = post(self, child);
        // The end of a child that found no room must not wake the endpoint, which would at once try another.
        let awaits = matches!(step, Step::Stuck) && self.endpoint().flags.take(Flags::AWAITS_REQUEST);
        self.core.release(child, Ok(()));
        if awaits {
            self.endpoint().flags |= Flags::AWAITS_REQUEST;
        }
        step
    }

    /// Has a step wait for the end of one of the endpoint's requests.
    pub fn await_request(&mut self) -> Step {
        self.endpoint().flags |= Flags::AWAITS_REQUEST;
        Step::Stuck
    }

    /// Goes on with a request among the bulk data of `lane`.
    pub fn go_on_in_bulk(&mut self, id: RequestId, lane: LaneId) -> Step {
        if self.queue == Queue::Bulk && self.is_on(lane) {
            return Step::More;
        }
        self.core.queue_step(id, lane, Queue::Bulk);
        Step::Over(Ok(()))
    }

    /// Gives a new request of the user's its `state`, and takes its steps.
    #[inline]
    pub fn submit(&mut self, id: RequestId, state: impl State) {
        self.request(id).set_state(state);
        self.submit_entry(id, Entry::Step(id));
    }

    /// Runs an entry for such a request at once if nothing is ahead of it, and queues what is left.
    pub fn submit_entry(&mut self, id: RequestId, entry: Entry) {
        let lane = self.lane();
        let Some(Step::Over(result)) = (lane.is_clear() && lane.is_live()).then(|| self.run(&entry)) else {
            return self.queue_entry(id, entry);
        };
        self.request(id).note(result);
        self.open_short_way();
    }

    /// Queues an entry for such a request.
    pub fn queue_entry(&mut self, id: RequestId, entry: Entry) {
        let queued = self.core.push(self.to, LaneId::MESSAGES, Queue::Ordered, entry);
        self.request(id).note(queued);
    }

    /// Sends as much as can be sent now, on each of the endpoint's lanes.
    pub fn drain_queues(mut self) {
        let mut position = 0;
        while position < self.endpoint().lanes.len() {
            self.turn_to(position);
            self.drain_lane();
            position += 1;
        }
        self.open_short_way();
    }

    fn drain_lane(&mut self) {
        let (lane, mut ep) =
            (&mut self.core.endpoints[self.to].lanes[self.position], Iface::ep(self.ifaces, self.transport));
        match lane.phase {
            Phase::Connecting if ep.is_connected() => lane.phase = Phase::Up,
            Phase::Up => {}
            Phase::Broken => {
                lane.phase = Phase::Closing;
                return ep.sever();
            }
            // An access to mapped memory needs no more than the lane's permit.
            Phase::Connecting | Phase::Closing if self.info.is_local() => {}
            Phase::Connecting | Phase::Closing | Phase::Ended => return,
        }
        if let Some(replay) = &mut lane.replay {
            self.core.has_held_back |= replay.catch_up(self.ifaces, self.transport);
        }
        // Bit n is set once the nth queue is stuck.
        let mut stuck = 0;
        while stuck & 1 << Queue::Control as u8 == 0
            && let Some((queue, entry)) =
                self.core.endpoints[self.to].lanes[self.position].pending.pop_next(stuck, &self.core.requests)
        {
            self.queue = queue;
            match self.run(&entry) {
                Step::Over(result) => {
                    entry.held_request().into_iter().for_each(|id| self.core.release(id, result))
                }
                Step::Aside if self.lane().pending.edit(Queue::Aside).try_reserve(1).is_ok() => {
                    self.lane().pending.edit(Queue::Aside).push_back(entry);
                }
                _ => {
                    self.lane().pending.edit(queue).push_front(entry);
                    stuck |= 1 << queue as u8;
                }
            }
        }
    }

    /// Takes an entry as far as it goes now.
    fn run(&mut self, entry: &Entry) -> Step {
        match *entry {
            Entry::Message(ref message, id) => self.tell(id, message),
            Entry::Step(id) => loop {
                let mut state =
                    self.request(id).state.take().expect("a request that takes steps has a state");
                let step = state.step(self, id);
                self.request(id).state.get_or_insert(state);
                if !matches!(step, Step::More) {
                    break step;
                }
            },
            Entry::Await(id) if self.core.requests.is_pending(id) => self.await_request(),
            Entry::Await(_) => Step::Over(Ok(())),
            Entry::Fence if self.lane().pending.front(Queue::Aside).is_some() => Step::Stuck,
            Entry::Fence => {
                self.endpoint().accesses.barriers -= 1;
                order_direct_accesses();
                Step::Over(Ok(()))
            }
        }
    }

    /// Lets short messages go straight to the message lane, if they would overtake nothing.
    #[inline]
    fn open_short_way(&mut self) {
        let endpoint = &mut self.core.endpoints[self.to];
        if endpoint.short_below == 0 && !endpoint.flags.contains(Flags::HEALS) && endpoint.has_clear_way() {
            let Lane { iface, ep, .. } = endpoint.lanes[0];
            (endpoint.short_below, endpoint.short_way) =
                (self.infos[usize::from(iface)].thresholds.short_below, Some((iface, ep)));
        }
    }
}
