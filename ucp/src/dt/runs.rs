//! Ranges of one region, each with its place in a peer, as the lists that a transport puts or gets.
//!
//! Its request's data keeps the region's memory, and with that its registration, until each post has completed.
#![allow(unsafe_code)]

use ucs::Status;
use ucs::mem::Span;
use uct::{AnyEp, Direction, Ep, Key, Post, Remote, Run, Token};

use super::{Buffer, local_right};
use crate::mem::Memory;

pub(crate) struct Runs {
    runs: Vec<Run>,
    /// How many have been posted.
    posted: usize,
    direction: Direction,
    /// The region's bytes and their key.
    whole: (Span, Key),
    is_on_device: bool,
    /// The longest that the transport takes.
    longest: usize,
}

impl Runs {
    /// An empty list in `memory`, unless that lacks a registration in `domain`. With none, the CPU has to reach it.
    pub fn new(memory: &Memory, direction: Direction, domain: Option<u8>, longest: usize) -> Option<Self> {
        let (right, is_on_device) = (local_right(direction), memory.device.is_some());
        let key = match domain {
            Some(domain) => memory.local(domain).filter(|it| it.granted.contains(right))?.local_key.clone(),
            None if is_on_device => return None,
            None => Key::whole(0),
        };
        (memory.access.contains(right) && longest > 0).then(|| Self {
            runs: Vec::new(),
            posted: 0,
            direction,
            whole: (memory.span, key),
            is_on_device,
            longest,
        })
    }

    /// Adds the `len` bytes at `offset`, for `address` in the peer, cut wherever a key or the transport demands.
    #[inline]
    pub fn push(
        &mut self,
        (offset, len): (usize, usize),
        mut address: u64,
        remote_key: &Key,
    ) -> Result<(), Status> {
        let mut rest = self.whole.0.get(offset, len).ok_or(Status::OutOfRange)?;
        while !rest.is_empty() {
            let keys = self.whole.1.at(rest.address() as u64).zip(remote_key.at(address));
            let ((key, local_len), (remote_key, remote_len)) = keys.ok_or(Status::InvalidAddress)?;
            let len = rest.len().min(local_len).min(remote_len).min(self.longest);
            let (span, remote) = (rest.slice(0, len), Remote { address, key: remote_key });
            self.runs.try_reserve(1).map_err(|_| Status::NoMemory)?;
            self.runs.push(Run { span, key, is_on_device: self.is_on_device, remote });
            (rest, address) = (rest.slice(len, rest.len() - len), address.wrapping_add(len as u64));
        }
        Ok(())
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// Whether all have been posted.
    pub fn is_empty(&self) -> bool {
        self.posted == self.runs.len()
    }

    /// Posts as many of the next as `ep` takes. `InvalidAddress` once the gate of `data` has closed.
    ///
    /// Whoever closes that gate has to wait for posts in flight, unless the kernel copies them within this call.
    pub fn post(&mut self, mut ep: AnyEp<'_>, data: &Buffer, token: Token) -> Result<Post, Status> {
        assert!(data.memory().is_some_and(|it| it.span == self.whole.0), "data that keeps the region");
        let _pass = data.gate().map(|gate| gate.enter().ok_or(Status::InvalidAddress)).transpose()?;
        // SAFETY: the request keeps the region's memory until the post has completed, and the peer gave out each address.
        let (post, count) = unsafe { ep.transfer_list(self.direction, &self.runs[self.posted..], token) }?;
        self.posted += if post == Post::Full { 0 } else { count };
        Ok(post)
    }
}
