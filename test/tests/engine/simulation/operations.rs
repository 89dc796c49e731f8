//! Every operation of a seed, from its post to its one completion.
//!
//! A buffer is checked as its operation completes, and then overwritten. So a late read shows as wrong bytes at the
//! peer, and a late write shows at the end.

use std::sync::LazyLock;

use rucx_test::pattern;
use ucp::Status;
use ucp::raw::{Completion, Engine, Posted, RequestId};

use super::scenario::{self, LONGEST_STRIPED};
use super::world::{Life, World};
use crate::rig::Buffer;

/// How many different payloads there are. A prime, so that those of neighbouring numbers start far apart.
const PAYLOADS: usize = 65_521;
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern::bytes(1, PAYLOADS + LONGEST_STRIPED));
static POISON: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0xdd; 2 * LONGEST_STRIPED]);

/// The first `len` bytes of the payload with this number.
pub fn payload(number: usize, len: usize) -> &'static [u8] {
    &NOISE[number * 40_503 % PAYLOADS..][..len]
}

#[track_caller]
pub fn assert_same(got: &[u8], wanted: &[u8], what: std::fmt::Arguments<'_>) {
    if got != wanted {
        let at = got.iter().zip(wanted).take_while(|(got, wanted)| got == wanted).count();
        panic!(
            "{what}: byte {at} of {} is {:02x?}, and should be {:02x?}",
            wanted.len(),
            got.get(at),
            wanted.get(at)
        );
    }
}

#[derive(Clone, Debug)]
pub enum Kind {
    Send,
    /// The message that it has matched, once that is known.
    TagReceive {
        message: Option<usize>,
    },
    /// The receive of an active message's data.
    DataReceive {
        message: usize,
    },
    StreamReceive,
    /// A put, a get or an atomic operation, and its place among its link's.
    Access {
        number: usize,
    },
    /// For each link that it covers, how many accesses came before it.
    Flush {
        covers: Vec<(usize, usize)>,
    },
    ForcedClose,
    Pages {
        pool: usize,
    },
    Revocation {
        pool: usize,
    },
}

pub struct Operation {
    pub worker: usize,
    /// The link that it was posted on.
    pub link: Option<usize>,
    pub kind: Kind,
    pub buffer: Buffer,
    id: Option<RequestId>,
    pub result: Option<Result<(), Status>>,
    pub is_cancelled: bool,
}

impl Operation {
    pub fn bytes(&self) -> &[u8] {
        self.buffer.bytes()
    }

    pub fn is_untouched_since_its_completion(&self) -> bool {
        self.bytes() == &POISON[..self.bytes().len()]
    }
}

impl std::fmt::Debug for Operation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { worker, link, kind, .. } = self;
        write!(f, "{kind:?} of {} bytes by worker {worker}", self.bytes().len())?;
        link.map_or(Ok(()), |link| write!(f, " on link {link}"))
    }
}

impl World {
    /// A buffer of any shape with these bytes.
    pub fn source(&mut self, bytes: Vec<u8>) -> Buffer {
        let shape = scenario::shape(&mut self.random, bytes.len());
        Buffer::of(bytes, shape)
    }

    pub fn room(&mut self, len: usize) -> Buffer {
        Buffer::room(len).shaped(scenario::shape(&mut self.random, len))
    }

    /// Has `post` start an operation on `buffer`, with the cookie that it is given.
    pub fn post(
        &mut self,
        (worker, link): (usize, Option<usize>),
        kind: Kind,
        mut buffer: Buffer,
        post: impl FnOnce(&mut Engine, &mut Buffer, u64) -> Result<Posted, Status>,
    ) {
        let (index, cookie) = (self.operations.len(), self.operations.len() as u64);
        let posted = post(&mut self.workers[worker].engine, &mut buffer, cookie);
        let operation = Operation { worker, link, kind, buffer, id: None, result: None, is_cancelled: false };
        self.note(format_args!("operation {index} is {operation:?}"));
        self.operations.push(operation);
        match posted {
            Ok(Posted::Pending(id)) => self.operations[index].id = Some(id),
            Ok(Posted::Done(completion)) => self.complete(completion),
            Err(status) => self.end(index, Err(status), None),
        }
        self.take_notices(worker);
    }

    pub fn complete(&mut self, completion: Completion) {
        self.end(completion.cookie as usize, completion.result, Some(completion));
    }

    /// Checks an operation that has completed, or that was refused and has no completion.
    fn end(&mut self, index: usize, result: Result<(), Status>, completion: Option<Completion>) {
        self.note(format_args!("operation {index} ends with {result:?}"));
        let operation = &mut self.operations[index];
        assert_eq!(operation.result.replace(result), None, "{operation:?} completed twice");
        let (tag, len) = completion.map_or((0, 0), |completion| (completion.tag, completion.len));
        let has_cause = match operation.kind.clone() {
            Kind::Send | Kind::ForcedClose => false,
            Kind::TagReceive { .. } => self.tag_receive_ended(index, tag, len),
            Kind::DataReceive { message } => self.receive_ended(index, message, len),
            Kind::StreamReceive => self.stream_receive_ended(index, len),
            Kind::Access { number } => self.access_ended(index, number),
            Kind::Pages { pool } => self.pages_ended(index, pool),
            Kind::Revocation { pool } => self.revocation_ended(pool),
            Kind::Flush { covers } => self.flush_ended(index, &covers),
        };
        let operation = &mut self.operations[index];
        let was_taken_back = operation.is_cancelled || self.workers[operation.worker].life == Life::Gone;
        let has_cause = has_cause
            || (result == Err(Status::Canceled) && was_taken_back)
            || operation.link.is_some_and(|link| self.causes.may_fail(&self.links[link]));
        assert!(
            result.is_ok() || has_cause,
            "operation {index}, {operation:?}, had no cause to end with {result:?}"
        );
        self.batches.remove(&index);
        let bytes = operation.buffer.bytes_mut();
        bytes.copy_from_slice(&POISON[..bytes.len()]);
    }

    /// Takes back one of the latest operations that are pending.
    pub fn cancel(&mut self) {
        let may = |it: &Operation| it.result.is_none() && self.workers[it.worker].life == Life::Running;
        let pending = (0..self.operations.len()).rev().filter(|&index| may(&self.operations[index]));
        if let Some(index) = self.random.choice(Vec::from_iter(pending.take(6))) {
            self.cancel_operation(index);
        }
    }

    pub fn cancel_operation(&mut self, index: usize) {
        self.note(format_args!("operation {index} is cancelled"));
        let operation = &mut self.operations[index];
        // Any other operation goes on as if nothing had been asked.
        operation.is_cancelled =
            matches!(operation.kind, Kind::Send | Kind::TagReceive { .. } | Kind::StreamReceive);
        let worker = operation.worker;
        self.workers[worker].engine.cancel(operation.id.expect("a pending operation has an id"));
        self.take_notices(worker);
    }

    /// The operations that are pending and that `is_wanted` picks.
    pub fn pending(&self, is_wanted: impl Fn(&Operation) -> bool) -> Vec<usize> {
        let operations = self.operations.iter().enumerate();
        operations.filter(|(_, it)| it.result.is_none() && is_wanted(it)).map(|(index, _)| index).collect()
    }
}
