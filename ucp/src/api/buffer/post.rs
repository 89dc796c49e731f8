//! Starting an operation in each of its forms: on a buffer that it keeps, borrows or copies.
//!
//! This is where the promise of [`raw`](crate::raw) is kept. A [`Request`] gives up its buffer only once the operation
//! is over, and a blocking call neither returns nor unwinds before that.

use ucs::{Error, Result, Status};

use super::{Keepable, Loan, Origin, Parked, Readable, Room, Writable};
use crate::api::call::{Answer, Reads, Starts, Tries, Writes, writes};
use crate::api::outcome::Keeps;
use crate::api::report::{Operation, Report, Success, explain};
use crate::api::shared::Shared;
use crate::api::shared::records::{Disposition, RecordId, Records};
use crate::api::shared::state::State;
use crate::raw::{EndpointId, Engine, Posted, Sink, Source, Span};
use crate::{Batch, GatherList, Mode, Outcome, Received, Request, TagPattern};

/// How much `try_send` keeps waiting for one endpoint, and what a message counts for besides its bytes.
const COPY_LIMIT: usize = 256 << 10;
const COPY_OVERHEAD: usize = 128;

/// What became of a post.
#[derive(Clone, Copy)]
pub(in crate::api) enum Started {
    Worked(Operation, Success),
    /// It is pending, or has failed.
    Recorded(RecordId),
    /// There was no memory for a record.
    Refused(Operation, EndpointId),
}

/// An operation that is about to start.
#[derive(Clone, Copy)]
pub(in crate::api) struct Post<'a, M: Mode> {
    pub shared: &'a Shared<M>,
    pub operation: Operation,
    pub endpoint: EndpointId,
}

impl<M: Mode> Post<'_, M> {
    /// An operation with no buffer.
    #[inline]
    pub fn bare(self, call: impl FnOnce(&mut Engine, u64) -> Answer) -> Request<(), M> {
        let started = self.start(None, |engine, _, cookie| call(engine, cookie));
        Request::new(self.shared, ((), Default::default()), |()| None, started)
    }

    /// An atomic operation that fetches a `W`.
    #[inline]
    pub fn fetch<W: Outcome + Keeps<Kept = ()>>(self, call: impl Writes) -> Request<W, M> {
        let started = self.start(
            None,
            #[inline(always)]
            |engine, records, cookie| {
                let word = records.stage(&[0; size_of::<u64>()])?.slice(0, size_of::<W>());
                // SAFETY: staged bytes stay until the record is freed.
                let mut posted = call(engine, unsafe { Sink::contiguous(word) }, cookie)?;
                if let Posted::Done(completion) = &mut posted {
                    completion.tag = records.fetched();
                }
                Ok(posted)
            },
        );
        Request::new(self.shared, ((), Default::default()), |()| None, started)
    }

    #[inline]
    pub fn read<B: Readable + Keepable>(self, buffer: B, call: impl Reads) -> Request<B, M> {
        let (loan, mut parked) = (buffer.loan(), Parked::new(buffer));
        // SAFETY: the request keeps the buffer, and a scope outlasts the operations on what it has lent.
        let started = unsafe { self.start_reading(parked.get(), loan, call) };
        Request::new(self.shared, (parked, Default::default()), B::erase, started)
    }

    /// A put of `list`, which `call` gets both as it is and as a source.
    pub fn gather(
        self,
        list: GatherList,
        call: impl FnOnce(&mut Engine, (&GatherList, Source<'_>), u64) -> Answer,
    ) -> Request<GatherList, M> {
        // SAFETY: the request keeps the list, whose parts are on the heap, and with it their regions.
        let source = unsafe { Source::scattered(list.parts()) };
        let started = self.start(None, |engine, _, cookie| call(engine, (&list, source), cookie));
        Request::new(self.shared, (Parked::new(list), ()), GatherList::erase, started)
    }

    /// A put or a get of `batch`, unless its check has failed.
    pub fn batch(
        self,
        batch: Batch,
        checked: Result<()>,
        call: impl FnOnce(&mut Engine, &Batch, u64) -> Answer,
    ) -> Request<Batch, M> {
        let started = match checked {
            Ok(()) => self.start(None, |engine, _, cookie| call(engine, &batch, cookie)),
            Err(error) => self.shared.peek(|state| self.refuse(state, error)),
        };
        Request::new(self.shared, (Parked::new(batch), ()), Batch::erase, started)
    }

    /// An operation that `buffer` is not safe to use without. If it needs a record and there is no memory, the process ends.
    pub fn without_fail<B: Keepable>(
        self,
        buffer: Parked<B>,
        call: impl FnOnce(&mut Engine, u64) -> Posted,
    ) -> Request<B, M> {
        let started = self.shared.post(|state| {
            let posted = call(&mut state.engine, state.records.next_cookie());
            self.record(state, None, Ok(posted))
        });
        Request::new(self.shared, (buffer, ()), B::erase, started)
    }

    #[inline]
    pub fn write<B: Writable + Keepable>(self, buffer: B, call: impl Writes) -> Request<B, M> {
        let (loan, mut parked) = (buffer.loan(), Parked::new(buffer));
        // SAFETY: the request keeps the buffer, and a scope outlasts the operations on what it has lent.
        let started = unsafe { self.start_writing(parked.get(), loan, call) };
        Request::new(self.shared, (parked, ()), B::erase, started)
    }

    /// As [`write`](Self::write), for a receive, which gives its message back if it is dropped.
    #[inline]
    pub fn receive<B: Writable + Keepable>(self, buffer: B, call: impl Writes) -> Request<Received<B>, M> {
        self.receive_by(buffer, move |sink, loan| self.start_returnable(sink, loan, call))
    }

    #[inline(always)]
    fn receive_by<B: Writable + Keepable>(
        self,
        buffer: B,
        start: impl FnOnce(Sink<'_>, Option<Loan>) -> Started,
    ) -> Request<Received<B>, M> {
        let (loan, mut parked) = (buffer.loan(), Parked::new(buffer));
        // SAFETY: the request keeps the buffer, and a scope outlasts the operations on what it has lent.
        let (room, started) = match unsafe { parked.get().sink() } {
            Ok(sink) => (Room(sink.cursor), start(sink, loan)),
            Err(error) => (Room::default(), self.shared.peek(|state| self.refuse(state, error))),
        };
        Request::new(self.shared, (parked, room), B::erase, started)
    }

    #[inline]
    pub fn read_blocking(self, mut buffer: impl Readable, call: impl Reads) -> Result<()> {
        // SAFETY: `wait_borrowed` is not left before the operation is over.
        let started = unsafe { self.start_reading(&mut buffer, None, call) };
        self.wait_borrowed(started, None).map(drop)
    }

    #[inline]
    pub fn write_blocking<B: Writable>(self, mut buffer: B, call: impl Writes) -> Result<Received<B>> {
        // SAFETY: the buffer is left alone here, and `wait_borrowed` is not left before the operation is over.
        let started = unsafe { self.start_writing(&mut buffer, None, call) };
        let success = self.wait_borrowed(started, None)?;
        Ok(Received::new(buffer, success))
    }

    /// As [`read`](Self::read), for a message that is likely to leave `at_once`.
    #[inline(always)]
    pub fn send<B: Readable + Keepable>(
        self,
        buffer: B,
        at_once: impl Tries,
        call: impl Reads,
    ) -> Request<B, M> {
        let (loan, mut parked) = (buffer.loan(), Parked::new(buffer));
        // SAFETY: the request keeps the buffer, and a scope outlasts the operations on what it has lent.
        let started = unsafe { self.start_sending(parked.get(), loan, at_once, call) };
        Request::new(self.shared, (parked, Default::default()), B::erase, started)
    }

    #[inline(always)]
    pub fn send_blocking(
        self,
        mut buffer: impl Readable,
        at_once: impl Tries,
        call: impl Reads,
    ) -> Result<()> {
        // SAFETY: the buffer is left alone here, and `wait_borrowed` is not left before the operation is over.
        let started = unsafe { self.start_sending(&mut buffer, None, at_once, call) };
        self.wait_borrowed(started, None).map(drop)
    }

    /// As [`receive`](Self::receive) for a tagged message. If that is all there is for whoever drives the worker to wait
    /// for, it makes their next turn now, and so takes no record for a message that is here.
    #[inline(always)]
    pub fn receive_tagged<B: Writable + Keepable>(
        self,
        buffer: B,
        tags: TagPattern,
    ) -> Request<Received<B>, M> {
        self.receive_by(
            buffer,
            #[inline(always)]
            move |sink, loan| {
                if sink.cursor.is_opaque() {
                    let call =
                        writes(|it, sink, cookie| Ok(it.tag_receive(tags.tag, tags.mask, sink, cookie)));
                    return self.start_returnable(sink, loan, call);
                }
                self.start_receiving(sink, tags, loan, false)
            },
        )
    }

    /// As [`write_blocking`](Self::write_blocking) for a tagged receive, which takes no record if it is soon over.
    #[inline(always)]
    pub fn receive_blocking<B: Writable>(self, mut buffer: B, tags: TagPattern) -> Result<Received<B>> {
        // SAFETY: the buffer is left alone here, and `wait_borrowed` is not left before the operation is over.
        let sink = unsafe { buffer.sink() }?;
        let room = Some(Room(sink.cursor)).filter(|room| !room.0.is_opaque());
        let success = self.wait_borrowed(self.start_receiving(sink, tags, None, true), room)?;
        Ok(Received::new(buffer, success))
    }

    /// Sends a copy of `bytes` that nobody waits for: `at_once` if it can, and otherwise unless too many wait.
    #[inline]
    pub fn read_copy(
        self,
        bytes: &[u8],
        at_once: impl FnOnce(&mut Engine, Source<'_>) -> Result<bool, Status>,
        call: impl Reads,
    ) -> Result<()> {
        self.shared.post(
            #[inline(always)]
            |state| {
                // SAFETY: `at_once` is done with the bytes when it returns.
                if at_once(&mut state.engine, unsafe { Source::contiguous(Span::of(bytes)) }) == Ok(true) {
                    return Ok(());
                }
                let price = bytes.len() + COPY_OVERHEAD;
                if state.copies.get(&self.endpoint).is_some_and(|waiting| waiting + price > COPY_LIMIT) {
                    return Err(Status::NoResource.into());
                }
                if !state.reserve_record() || state.copies.try_reserve(1).is_err() {
                    return Err(Status::NoMemory.into());
                }
                // SAFETY: staged bytes stay until the record is freed.
                let source = unsafe { Source::contiguous(state.records.stage(bytes)?) };
                let answer = call(&mut state.engine, source, state.records.next_cookie());
                let id = match self.record(state, None, answer) {
                    Started::Recorded(id) => id,
                    Started::Worked(..) => return Ok(()),
                    Started::Refused(..) => return Err(Status::NoMemory.into()),
                };
                if let Some(report) = state.take_report(id) {
                    return report.result();
                }
                state.adopt(id, Disposition::Copied(self.endpoint, price), None);
                *state.copies.entry(self.endpoint).or_default() += price;
                Ok(())
            },
        )
    }

    /// A receive of `bytes`, which are here already.
    pub fn fill<B: Writable + Keepable>(self, mut buffer: B, bytes: &[u8]) -> Request<Received<B>, M> {
        let Self { shared, operation, endpoint } = self;
        // SAFETY: the sink is done with before the buffer is touched again.
        let filled = unsafe { buffer.sink() }.and_then(|sink| {
            let explain = |status| {
                shared.peek(|state| explain(&state.engine, operation, endpoint, status, bytes.len()))
            };
            sink.fill(bytes).map_err(explain)
        });
        let success = Success { endpoint, value: 0, len: bytes.len(), order: 0 };
        let started = match filled {
            Ok(()) => Started::Worked(operation, success),
            Err(error) => {
                let report = Report { error: Some(error), ..success.report(operation) };
                shared.peek(|state| self.record_over(state, report))
            }
        };
        Request::new(shared, (Parked::new(buffer), Room::default()), B::erase, started)
    }

    /// # Safety
    /// The buffer is neither used nor dropped, and what it borrows lives, until the operation is over.
    #[inline(always)]
    unsafe fn start_reading(
        &self,
        buffer: &mut impl Readable,
        loan: Option<Loan>,
        call: impl Reads,
    ) -> Started {
        // SAFETY: the buffer is promised to be neither used nor dropped until the operation is over.
        let origin = match unsafe { buffer.origin() } {
            Ok(origin) => origin,
            Err(error) => return self.shared.peek(|state| self.refuse(state, error)),
        };
        self.start(
            loan,
            #[inline(always)]
            |engine, records, cookie| call(engine, steady(origin, records)?, cookie),
        )
    }

    /// # Safety
    /// The buffer is neither used nor dropped, and what it borrows lives, until the operation is over.
    #[inline(always)]
    unsafe fn start_sending(
        self,
        buffer: &mut impl Readable,
        loan: Option<Loan>,
        at_once: impl Tries,
        call: impl Reads,
    ) -> Started {
        // SAFETY: the buffer is promised to be neither used nor dropped until the operation is over.
        let origin = match unsafe { buffer.origin() } {
            Ok(origin) => origin,
            Err(error) => return self.shared.peek(|state| self.refuse(state, error)),
        };
        let source = match origin {
            Origin::InPlace(source) => source,
            // SAFETY: `at_once` is done with the bytes when it returns.
            Origin::Moving(bytes) => unsafe { Source::contiguous(Span::of(bytes)) },
        };
        let id = self.shared.post(
            #[inline(always)]
            |state| {
                if loan.is_none_or(|loan| loan.worker == state.serial) && at_once(&mut state.engine, source) {
                    return None;
                }
                std::hint::cold_path();
                match self.start_general(state, loan, move |it, records, cookie| {
                    call(it, steady(origin, records)?, cookie)
                }) {
                    Started::Worked(..) => None,
                    Started::Recorded(id) => Some(Some(id)),
                    Started::Refused(..) => Some(None),
                }
            },
        );
        let success = Success { endpoint: self.endpoint, value: 0, len: source.cursor.len(), order: 0 };
        match id {
            Some(id) => self.recorded(id),
            None => Started::Worked(self.operation, success),
        }
    }

    /// # Safety
    /// The buffer is neither used nor dropped, and what it borrows lives, until the operation is over.
    #[inline(always)]
    unsafe fn start_writing(
        &self,
        buffer: &mut impl Writable,
        loan: Option<Loan>,
        call: impl Writes,
    ) -> Started {
        // SAFETY: the buffer is promised to be neither used nor dropped until the operation is over.
        match unsafe { buffer.sink() } {
            Ok(sink) => self.start(
                loan,
                #[inline(always)]
                |engine, _, cookie| call(engine, sink, cookie),
            ),
            Err(error) => self.shared.peek(|state| self.refuse(state, error)),
        }
    }

    #[inline(always)]
    fn start_receiving(self, sink: Sink<'_>, tags: TagPattern, loan: Option<Loan>, blocks: bool) -> Started {
        let started = self.shared.post(
            #[inline(always)]
            |state| {
                let TagPattern { tag, mask } = tags;
                if loan.is_none()
                    && !state.is_shut_down
                    && state.engine.next_position() < state.records.positions()
                    && let Some(op) =
                        state.engine.tag_receive_ahead(tag, mask, sink, state.records.next_cookie())
                {
                    let id = RecordId::from(op);
                    return if blocks || (state.records.is_empty() && state.parking.is_driven()) {
                        let missed = |state: &mut State<M>| _ = state.insert(op, self.operation);
                        state.progress_for(id, blocks, missed).ok_or(Some(id))
                    } else {
                        Err(Some(state.insert(op, self.operation)))
                    };
                }
                std::hint::cold_path();
                match self.start_general(state, loan, move |it, _, cookie| {
                    Ok(it.tag_receive(tag, mask, sink, cookie))
                }) {
                    Started::Worked(_, success) => Ok(success),
                    Started::Recorded(id) => Err(Some(id)),
                    Started::Refused(..) => Err(None),
                }
            },
        );
        match started {
            Ok(success) => Started::Worked(self.operation, success),
            Err(id) => self.recorded(id),
        }
    }

    /// Starts a receive, which keeps a copy of its message if `sink` could not give that back.
    #[inline]
    fn start_returnable(self, mut sink: Sink<'_>, loan: Option<Loan>, call: impl Writes) -> Started {
        self.shared.post(|state| {
            let is_copied = sink.cursor.is_opaque();
            let started = self.start_in(state, loan, |engine, _, cookie| {
                if is_copied && !engine.keep_copy(&mut sink, cookie) {
                    return Err(Status::NoMemory);
                }
                call(engine, sink, cookie)
            });
            match started {
                // The copy lasts as long as the record.
                Started::Worked(operation, success) if is_copied => {
                    self.record_over(state, success.report(operation))
                }
                started => started,
            }
        })
    }

    #[inline]
    fn recorded(&self, id: Option<RecordId>) -> Started {
        id.map_or(Started::Refused(self.operation, self.endpoint), Started::Recorded)
    }

    #[inline(always)]
    fn start(&self, loan: Option<Loan>, call: impl Starts) -> Started {
        self.shared.post(
            #[inline(always)]
            |state| self.start_in(state, loan, call),
        )
    }

    /// What a short path falls back on, kept out of its way.
    #[inline(never)]
    fn start_general(self, state: &mut State<M>, loan: Option<Loan>, call: impl Starts) -> Started {
        self.start_in(state, loan, call)
    }

    #[inline(always)]
    fn start_in(&self, state: &mut State<M>, loan: Option<Loan>, call: impl Starts) -> Started {
        if loan.is_some_and(|loan| loan.worker != state.serial) {
            let message = "the buffer was lent by a scope of another worker";
            return self.refuse(state, Error::new(Status::InvalidParam, message));
        }
        if !state.reserve_record() {
            return self.recorded(None);
        }
        let cookie = state.records.next_cookie();
        let answer = call(&mut state.engine, &mut state.records, cookie);
        self.record(state, loan, answer)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn record(&self, state: &mut State<M>, loan: Option<Loan>, answer: Answer) -> Started {
        match answer {
            Ok(Posted::Done(completion)) if completion.result.is_ok() => {
                Started::Worked(self.operation, Success::of(completion))
            }
            Ok(Posted::Done(completion)) => {
                let report = Report::of(&state.engine, self.operation, completion);
                self.record_over(state, report)
            }
            Ok(Posted::Pending(op)) => {
                let id = state.insert(op, self.operation);
                state.records.keep_staged(id);
                if let Some(loan) = loan {
                    state.records[id].scope = Some(loan.scope);
                    state.scopes.lent(loan.scope, id);
                }
                if state.is_shut_down {
                    state.cancel([op]);
                }
                Started::Recorded(id)
            }
            Err(status) => {
                let error = explain(&state.engine, self.operation, self.endpoint, status, 0);
                self.refuse(state, error)
            }
        }
    }

    #[inline]
    fn refuse(&self, state: &mut State<M>, error: Error) -> Started {
        self.record_over(state, Report::refused(self.operation, self.endpoint, error))
    }

    #[cold]
    fn record_over(self, state: &mut State<M>, report: Report) -> Started {
        self.recorded(state.insert_over(report))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn wait_borrowed(&self, started: Started, room: Option<Room>) -> Result<Success> {
        match started {
            Started::Worked(_, success) => Ok(success),
            Started::Recorded(id) => {
                std::hint::cold_path();
                self.shared.wait_borrowed(id, room).split().map_err(|(error, _)| error)
            }
            Started::Refused(..) => Err(Status::NoMemory.into()),
        }
    }
}

/// A source that stays where it is for as long as the post's record.
#[inline]
fn steady<'a>(origin: Origin<'a>, records: &mut Records) -> Result<Source<'a>, Status> {
    match origin {
        Origin::InPlace(source) => Ok(source),
        // SAFETY: staged bytes stay until the record is freed.
        Origin::Moving(bytes) => Ok(unsafe { Source::contiguous(records.stage(bytes)?) }),
    }
}
