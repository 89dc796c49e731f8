//! Posts for callers who cannot wait: each is over within its call, or does nothing.
//!
//! A send or a put goes if it is short and contiguous, and its lane takes it now. It says whether it has, and no notice follows.

use std::borrow::Cow;

use ucs::Status;
use uct::Post;

use super::Engine;
use crate::core::{Action, AmFlags, EndpointId, Flags, MessageId, RemoteAccess, RequestId, Sender, Short};
use crate::dt::Source;
use crate::mem::RemoteKey;
use crate::proto::eager::{AmFirst, Tag};
use crate::proto::flow::credit;
use crate::proto::rma::emulated::Put;
use crate::proto::{flush, stream};
use crate::wire::Header;

/// Attempts, which never leave an operation pending.
impl Engine {
    /// Sends a tagged message, if that can be done now.
    pub fn try_tag_send(&mut self, to: EndpointId, tag: u64, source: Source<'_>) -> Result<bool, Status> {
        self.try_send(to, Tag::short(tag, source.cursor), flush::admit_message)
    }

    /// The same for an active message.
    pub fn try_am_send(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
    ) -> Result<bool, Status> {
        let short = AmFirst::short(id, flags, header, source.cursor);
        short.map_or(Ok(false), |short| self.try_send(to, short, flush::admit_message))
    }

    /// The same for bytes of the endpoint's stream.
    pub fn try_stream_send(&mut self, to: EndpointId, source: Source<'_>) -> Result<bool, Status> {
        self.connect_if_unused(to);
        let (endpoint, len) = (self.core.endpoints.open(to)?, source.cursor.len());
        stream::check_open(endpoint)?;
        let is_sent = stream::takes(endpoint, len)
            && self.try_send(to, stream::short(source.cursor), flush::admit_message)?;
        if let Some(endpoint) = self.core.endpoints.get_mut(to).filter(|_| is_sent) {
            stream::note_sent(endpoint, len);
        }
        Ok(is_sent)
    }

    /// The same for a put. Into a region that is mapped here, it may be of any length.
    pub fn try_put(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        source: Source<'_>,
    ) -> Result<bool, Status> {
        if self.put_at_once(to, key, offset, source) {
            return Ok(true);
        }
        let (key, data) = (Cow::Borrowed(key), source.cursor);
        let access = RemoteAccess { key, offset, action: Action::Put, data_len: data.len(), list: None };
        access.check()?;
        access.check_peer(self.core.endpoints.open(to)?)?;
        self.try_send(to, Put::short(&access, data), |tx| {
            _ = flush::admit(tx, access.footprint(access.message_path()))
        })
    }

    fn try_send(
        &mut self,
        to: EndpointId,
        short: Short<'_, impl Header>,
        admit: impl FnOnce(&mut Sender<'_>),
    ) -> Result<bool, Status> {
        self.connect_if_unused(to);
        self.settle();
        if !self.core.endpoints.open(to)?.is(Flags::READY) {
            return Ok(false);
        }
        admit(&mut Sender::new(&mut self.core, &mut self.ifaces, to));
        credit::refill(&mut self.core, to, short.cost);
        self.settle();
        let post = short.post_unheard(&mut self.core, &mut self.ifaces, to)?;
        if post == Some(Post::InFlight) {
            self.poll_within_post(self.core.endpoints[to].lanes[0].iface.into());
        }
        Ok(post.is_some())
    }

    /// Whether a receive of `message` into the host's memory would be over within its post.
    pub fn is_at_hand(&mut self, message: MessageId) -> bool {
        let arrival = self.matcher.unexpected.get(message);
        arrival.is_none_or(|it| it.bytes().is_some() && it.sender == RequestId::NONE)
            && !self.is_out_of_turn(message)
    }

    /// The same for a receive that waits for `len` bytes of the endpoint's stream.
    pub fn stream_has(&mut self, from: EndpointId, len: usize) -> bool {
        self.connect_if_unused(from);
        self.settle();
        let is_in_turn = !self.core.has_notices();
        self.core.endpoints.get_mut(from).is_none_or(|endpoint| is_in_turn && stream::has(endpoint, len))
    }
}
