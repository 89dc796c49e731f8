//! A request's life, from its post to its completion.
//!
//! It ends only once it is idle, and so ends exactly once, and when nothing touches its memory any more.

use ucs::mem::can_allocate;
use ucs::{Error, Status};

use super::{
    ANSWER, Awaits, Completion, Core, Deferred, Endpoint, EndpointId, Flags, LaneId, Notice, Owner, Posted,
    Queue, Request, RequestId, State,
};
use crate::dt::Buffer;
use crate::wire::Encoded;

/// Memory is looked for once in so many requests, and not at all for the first so many.
const ROOM_STEP: usize = 256;
/// What a request may allocate besides its slot, such as a key or an active message's header.
const REQUEST_EXTRAS: usize = 1024;

impl Core {
    /// Makes sure that there is memory for one more request on `endpoint`, which may be none, up to its notice.
    #[inline]
    pub fn make_room(&mut self, endpoint: EndpointId) -> Result<(), Status> {
        if self.requests.taken() + self.notices.len() < ROOM_STEP || self.grow(endpoint) {
            Ok(())
        } else {
            Err(Status::NoMemory)
        }
    }

    /// Grows the tables ahead of need, since what happens to a request after its post cannot be refused.
    #[inline(never)]
    fn grow(&mut self, endpoint: EndpointId) -> bool {
        let len = self.requests.taken();
        // Requests that have ended leave their notices behind.
        if len >= self.requests.room || self.notices.len() + len + ROOM_STEP > self.notices.capacity() {
            // Twice the step, for the requests that the engine starts by itself.
            let found = self.requests.try_reserve(2 * ROOM_STEP)
                && self.notices.try_reserve(len + 2 * ROOM_STEP).is_ok()
                && can_allocate(2 * ROOM_STEP * REQUEST_EXTRAS);
            if !found {
                return false;
            }
            self.requests.room = len + ROOM_STEP;
        }
        self.endpoints
            .get_mut(endpoint)
            .is_none_or(|it| it.lanes.iter_mut().all(|lane| lane.pending.try_reserve()))
    }

    /// Adds a request of `endpoint`'s.
    #[inline(always)]
    pub fn add(&mut self, endpoint: EndpointId, request: Request) -> RequestId {
        let id = self.requests.insert(request);
        self.bind(id, endpoint);
        id
    }

    /// Makes a request one of `endpoint`'s, so that it fails when that does.
    #[inline]
    pub fn bind(&mut self, id: RequestId, endpoint: EndpointId) {
        self.requests[id].endpoint = endpoint;
        if let Some(endpoint) = self.endpoints.get_mut(endpoint) {
            endpoint.requests.push(&mut self.requests, id);
        }
    }

    /// Starts a request of the engine's own, whose first step is in `queue`.
    pub fn spawn(&mut self, endpoint: EndpointId, queue: Queue, state: impl State) -> RequestId {
        let id = self.add(endpoint, Request::empty(Owner::Nobody));
        self.requests[id].set_state(state);
        self.queue_step(id, LaneId::MESSAGES, queue);
        self.release(id, Ok(()));
        id
    }

    /// Runs `call` on a request's state, if it has one.
    #[inline]
    pub fn with_state<T>(
        &mut self,
        id: RequestId,
        call: impl FnOnce(&mut dyn State, &mut Self) -> T,
    ) -> Option<T> {
        let mut state = self.requests[id].state.take()?;
        let answer = call(&mut *state, self);
        self.requests[id].state.get_or_insert(state);
        Some(answer)
    }

    /// Drops one hold.
    #[inline]
    pub fn release(&mut self, id: RequestId, result: Result<(), Status>) {
        self.requests[id].holds -= 1;
        self.settle(id, result);
    }

    /// Notes that the peer has nothing more to say about a request.
    pub fn answered(&mut self, id: RequestId, result: Result<(), Status>) {
        self.requests[id].awaits = Awaits::Nothing;
        self.settle(id, result);
    }

    /// Ends a request that no queue or transport holds any longer, whatever it awaits.
    pub fn abort(&mut self, id: RequestId, status: Status) {
        if let Some(request) = self.requests.get_mut(id) {
            // One that is idle has all its bytes, and waits only for its copies.
            let result = if request.is_idle() { Ok(()) } else { Err(status) };
            request.holds = 0;
            request.data.await_copies(request.result.and(result).is_ok());
            self.answered(id, result);
        }
    }

    /// Takes the end of a lane, and fails what was tied to it. The message lane's queue waits for the lane that takes over.
    pub fn end_lane(&mut self, id: EndpointId, lane: LaneId, status: Status) {
        let endpoint = &mut self.endpoints[id];
        let mut pending = endpoint.lanes.end(lane);
        // A put or a get can go another way, if the endpoint does go on.
        let status = if lane.is_rail() {
            endpoint.error.as_ref().map_or(status, Error::status)
        } else {
            Status::Unsupported
        };
        while let Some((_, entry)) = pending.pop_next(0, &self.requests) {
            entry.held_request().into_iter().for_each(|request| self.release(request, Err(status)));
        }
        for request in if lane.is_rail() { self.requests_of(id) } else { Vec::new() } {
            if self.requests.get(request).is_some_and(|request| request.lane == lane) {
                self.abort(request, status);
            }
        }
        self.endpoints.wake(id);
    }

    /// Takes a transport's word that a post is over.
    pub fn post_completed(&mut self, id: RequestId, result: Result<u64, Status>) {
        self.work_done = self.work_done.wrapping_add(ANSWER);
        let request = &mut self.requests[id];
        let result =
            result.map(|old| request.tag = if old == 0 { request.tag } else { old }).or_else(|status| {
                let Some(Endpoint { error, lanes, .. }) = self.endpoints.get_mut(request.endpoint) else {
                    return Err(status);
                };
                match (error, lanes.replay_mut().filter(|_| !request.lane.is_rail())) {
                    // The transport knows only that we closed the lane; the endpoint knows why.
                    (Some(error), _) if status == Status::Canceled => Err(error.status()),
                    (None, Some(replay)) => {
                        // A message will be sent again, and a put or a get has to find another way.
                        replay.counters.stale += 1;
                        if request.is_one_sided { Err(Status::Unsupported) } else { Ok(()) }
                    }
                    _ => Err(status),
                }
            });
        self.release(id, result);
    }

    /// Makes a request's result final, and keeps it until `message` is on its way. The peer then does not have to wait
    /// for this side to be polled again.
    pub fn acknowledge(&mut self, id: RequestId, message: impl Into<Encoded>) {
        self.requests[id].is_decided = true;
        self.queue_message(id, Queue::Control, message);
    }

    /// Cancels a request of an endpoint's as far as its protocol can.
    pub fn cancel(&mut self, id: RequestId) {
        self.finish_copying(id);
        if self.requests.get(id).is_some()
            && self.with_state(id, |state, core| state.cancel(core, id)) == Some(true)
        {
            let Request { endpoint, is_unsent, .. } = self.requests[id];
            self.abort(id, Status::Canceled);
            if let Some(lane) = self.endpoints[endpoint].lanes.get_mut(LaneId::MESSAGES).filter(|_| is_unsent)
            {
                lane.pending.note_cancelled(&self.requests);
            }
            self.endpoints.wake(endpoint);
        }
    }

    /// Has the next flush of a request's endpoint report its failure, also if its completion is waiting already.
    pub fn abandon(&mut self, id: RequestId) {
        if let Some(request) = self.requests.get_mut(id) {
            request.is_abandoned = true;
        } else if let Some(Notice::Completed(completion)) = self.notice_of(id).map(|at| &self.notices[at]) {
            self.endpoints.fail_next_flush(completion.endpoint, completion.result);
        }
    }

    /// What the post that has started a request answers.
    #[inline]
    pub fn outcome(&mut self, id: RequestId) -> Posted {
        let Some(completion) = self.take_completion(id) else { return Posted::Pending(id) };
        self.requests.release_position(id.index());
        Posted::Done(completion)
    }

    /// Takes the notice of a request's end out of turn.
    #[inline]
    pub fn take_completion(&mut self, id: RequestId) -> Option<Completion> {
        if self.requests.is_pending(id) {
            return None;
        }
        match self.notice_of(id).and_then(|position| self.notices.remove(position)) {
            Some(Notice::Completed(completion)) => Some(completion),
            _ => None,
        }
    }

    pub(super) fn notice_of(&self, id: RequestId) -> Option<usize> {
        self.notices.iter().rposition(|notice| matches!(notice, Notice::Completed(it) if it.request == id))
    }

    #[inline]
    pub(super) fn settle(&mut self, id: RequestId, result: Result<(), Status>) {
        let request = &mut self.requests[id];
        request.note(result);
        if request.is_idle() {
            self.finish(id);
        }
    }

    /// Ends an idle request, unless its protocol has more for it to do.
    fn finish(&mut self, id: RequestId) {
        if self.requests[id].data.is_staged() && self.is_copying(id) {
            return;
        }
        if !self.requests[id].is_decided
            && self.with_state(id, |state, core| state.finish(core, id)).is_some()
            && !self.requests[id].is_idle()
        {
            return;
        }
        self.unbind(id);
        let Owner::User { cookie } = self.requests[id].owner else { return self.finish_own(id) };
        let Request { endpoint, tag, len, order, result, is_abandoned, data, .. } = self.requests.take(id);
        self.requests.retire(id);
        let result = data.outcome(len, result);
        if is_abandoned {
            self.endpoints.fail_next_flush(endpoint, result);
        }
        self.notify(Notice::Completed(Completion { cookie, request: id, result, endpoint, tag, len, order }));
        self.dispose(data);
    }

    /// Ends a request of the engine's own.
    #[inline(never)]
    fn finish_own(&mut self, id: RequestId) {
        let mut request = self.requests.take(id);
        self.requests.unreserve(id);
        let Request { endpoint, result, .. } = request;
        match request.owner {
            // The end of an endpoint aborts its requests in any order.
            Owner::Parent(parent) | Owner::Batch(parent) if self.requests.is_pending(parent) => {
                let verdict =
                    self.with_state(parent, |state, core| state.child_ended(core, parent, (id, &request)));
                self.release(parent, verdict.unwrap_or(result));
            }
            Owner::Message(message) => {
                self.defer(Deferred::Refill {
                    message,
                    from: endpoint,
                    bytes: request.data.take_owned(),
                    result,
                });
            }
            _ => {}
        }
        self.dispose(request.data);
    }

    /// Ends a request whose owner has heard of that in another way.
    pub fn discard(&mut self, id: RequestId) {
        self.unbind(id);
        let data = self.requests.take(id).data;
        self.requests.unreserve(id);
        self.dispose(data);
    }

    #[inline]
    fn unbind(&mut self, id: RequestId) {
        let owner = self.requests[id].endpoint;
        if let Some(endpoint) = self.endpoints.get_mut(owner) {
            endpoint.requests.remove(&mut self.requests, id);
            if endpoint.flags.take(Flags::AWAITS_REQUEST)
                || (endpoint.requests.is_empty() && endpoint.waits_for_idle())
            {
                self.endpoints.wake(owner);
            }
        }
    }

    /// A region's last holder runs the user's destructor, which must not happen in here.
    #[inline(always)]
    fn dispose(&mut self, data: Buffer) {
        if let Some(memory) = data.release() {
            self.notify(Notice::Released(memory));
        }
    }
}
