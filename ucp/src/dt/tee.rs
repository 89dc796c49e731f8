//! Copies of what receives take in, where their buffers could not give the message back.
//!
//! That is so for an [`Unpack`](super::Unpack), and for a buffer that is too short. The receive then writes through a
//! tee, which takes the whole message and passes on what fits.
#![allow(unsafe_code)]

use hashbrown::HashMap;
use ucs::Status;

use super::cursor::{Cursor, Shape};

pub(super) struct Tee {
    sink: Cursor,
    /// The sink's length before any failure.
    room: usize,
    /// `None` once there has been no memory for it.
    copy: Option<Vec<u8>>,
    result: Result<(), Status>,
    /// What it has taken from [`Tees::spare`].
    price: usize,
}

impl Tee {
    pub fn write(&mut self, bytes: &[u8]) {
        self.result = self.result.and(self.sink.write(bytes));
        self.copy.take_if(|copy| copy.try_reserve(bytes.len()).is_err());
        if let Some(copy) = &mut self.copy {
            copy.extend_from_slice(bytes);
        }
    }

    /// How the receive would have ended with no tee.
    pub fn verdict(&self) -> Result<(), Status> {
        self.result.and(if self.sink.offset() > self.room { Err(Status::Truncated) } else { Ok(()) })
    }
}

/// A tee's copy, unless memory ran out, and its [verdict](Tee::verdict).
type Kept = (Option<Vec<u8>>, Result<(), Status>);

/// A worker's tees, by the cookies of their receives. Each has to be [removed](Self::remove) once its receive is over.
#[derive(Default)]
pub(crate) struct Tees {
    /// Each is alone in a vector, which unlike a box can move while a cursor points into it.
    all: HashMap<u64, Vec<Tee>>,
    /// How many more bytes of messages that are too long for their buffers may be kept.
    pub spare: usize,
}

impl Tees {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Has `sink`, which nothing has written yet, write through a tee. Says whether there was memory for that.
    pub fn insert(&mut self, sink: &mut Cursor, cookie: u64) -> bool {
        let mut home = Vec::new();
        if home.try_reserve_exact(1).is_err() || self.all.try_reserve(1).is_err() {
            return false;
        }
        home.push(Tee { sink: *sink, room: sink.len(), copy: Some(Vec::new()), result: Ok(()), price: 0 });
        *sink = Cursor::new(Shape::Teed(home.as_mut_ptr()), sink.len());
        self.all.insert(cookie, home);
        true
    }

    /// Lets `sink`, which nothing has written yet, take a message of `len` bytes whole, if there is room to spare.
    #[inline(always)]
    pub fn widen(&mut self, sink: &mut Cursor, cookie: u64, len: usize) {
        if len > sink.len() {
            *sink = self.widened(*sink, cookie, len);
        }
    }

    #[cold]
    fn widened(&mut self, mut sink: Cursor, cookie: u64, len: usize) -> Cursor {
        if len > self.spare || !(self.all.contains_key(&cookie) || self.insert(&mut sink, cookie)) {
            return sink;
        }
        let tee = self.all.get_mut(&cookie).expect("a tee that has just been found").as_mut_ptr();
        // SAFETY: the tee is in its vector, and no cursor is in use.
        unsafe { (*tee).price = len };
        self.spare -= len;
        Cursor::new(Shape::Teed(tee), len)
    }

    /// Ends the tee of a receive that is over.
    pub fn remove(&mut self, cookie: u64) -> Option<Kept> {
        let tee = self.all.remove(&cookie)?.pop()?;
        self.spare += tee.price;
        let verdict = tee.verdict();
        Some((tee.copy, verdict))
    }
}
