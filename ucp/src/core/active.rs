//! An active message as its receiver gets it: an id, a header and data, with no receive posted.

use std::fmt;

use ucs::slots::SlotId;

use super::EndpointId;

/// How many emptied messages are kept for reuse, and the most data that one keeps room for.
const SPARES: (usize, usize) = (64, 64 << 10);

/// A message that a probe has claimed, or the data of an active message, waiting to be received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ucp_tag_message_h")]
pub struct MessageId(pub(crate) SlotId);

impl MessageId {
    /// The id as a number, which is never 0.
    pub const fn to_bits(self) -> u64 {
        self.0.to_bits()
    }

    /// The id with these bits.
    pub const fn from_bits(bits: u64) -> Self {
        Self(SlotId::from_bits(bits))
    }
}

bitflags::bitflags! {
    /// How to send an active message.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct AmFlags: u8 {
        /// Offer the receiver an endpoint to reply on.
        const REPLY = 1;
        /// Send the data with the message, whatever its size.
        const EAGER = 1 << 1;
        /// Keep the data here until the receiver asks for it, whatever its size.
        const RENDEZVOUS = 1 << 2;
    }
}

/// Where an active message's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmPayload<'a> {
    /// Here. It does not move while the message lives, and is aligned as `malloc` aligns.
    Arrived(&'a [u8]),
    /// With the sender, whose send completes once this has been given to
    /// [`receive_message`](crate::raw::Engine::receive_message) or [`discard`](crate::raw::Engine::discard).
    Rendezvous(MessageId),
}

/// An active message that has arrived. [`recycle`](crate::raw::Engine::recycle) saves the next one's allocation.
pub struct ActiveMessage(Box<Contents>);

struct Contents {
    id: u16,
    from: EndpointId,
    reply: bool,
    header: Vec<u8>,
    data: Vec<u8>,
    len: usize,
    rendezvous: Option<MessageId>,
}

impl ActiveMessage {
    /// The id that the sender gave it.
    #[inline]
    pub fn id(&self) -> u16 {
        self.0.id
    }

    /// Where it came from. Only with [`AmFlags::REPLY`] is the end of that endpoint announced.
    #[inline]
    pub fn endpoint(&self) -> EndpointId {
        self.0.from
    }

    /// Whether it was sent with [`AmFlags::REPLY`].
    #[inline]
    pub fn wants_reply(&self) -> bool {
        self.0.reply
    }

    /// The sender's header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.0.header
    }

    /// The length of its data.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no data.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its data.
    #[inline]
    pub fn payload(&self) -> AmPayload<'_> {
        self.0.rendezvous.map_or(AmPayload::Arrived(&self.0.data), AmPayload::Rendezvous)
    }

    /// Takes the data that has arrived. The buffer is a real allocation even if it is empty.
    pub fn take_data(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0.data)
    }

    /// Notes where its data can be received now.
    pub(crate) fn set_rendezvous(&mut self, message: MessageId) {
        self.0.rendezvous = Some(message);
    }

    #[cold]
    fn fresh() -> Self {
        let (from, header, data) = (EndpointId::NONE, Vec::new(), Vec::new());
        Self(Box::new(Contents { id: 0, from, reply: false, header, data, len: 0, rendezvous: None }))
    }

    /// Gives it all of its data at once.
    #[inline]
    pub(crate) fn fill(&mut self, data: &[u8]) {
        ucs::mem::refill(&mut self.0.data, data);
    }

    /// Makes room for its data, as far as the sender's word can be trusted. Each fragment makes sure of its own.
    pub(crate) fn expect_data(&mut self) {
        const TRUSTED_LEN: usize = 1 << 20;

        _ = self.0.data.try_reserve_exact(self.0.len.clamp(1, TRUSTED_LEN));
    }

    /// Adds to its data, and says whether there was memory for that.
    pub(crate) fn extend(&mut self, bytes: &[u8]) -> bool {
        self.0.data.try_reserve(bytes.len()).map(|()| self.0.data.extend_from_slice(bytes)).is_ok()
    }

    /// How many bytes came with it.
    pub(crate) fn arrived_len(&self) -> usize {
        self.0.header.len() + if self.0.rendezvous.is_none() { self.0.len } else { 0 }
    }
}

impl fmt::Debug for ActiveMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("id", &self.id())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

/// Makes the messages that arrive, from those that the user has given back.
#[derive(Default)]
pub(crate) struct Spares(Vec<ActiveMessage>);

impl Spares {
    #[inline]
    pub fn recycle(&mut self, message: ActiveMessage) {
        if self.0.len() < SPARES.0 && message.0.data.capacity() <= SPARES.1 {
            self.0.push(message);
        }
    }

    /// A message with `len` bytes of data, none of which have come yet.
    #[inline(always)]
    pub fn blank(
        &mut self,
        id: u16,
        from: EndpointId,
        reply: bool,
        user_header: &[u8],
        len: usize,
    ) -> ActiveMessage {
        let mut contents = self.0.pop().unwrap_or_else(ActiveMessage::fresh).0;
        (contents.id, contents.from, contents.reply, contents.len, contents.rendezvous) =
            (id, from, reply, len, None);
        contents.data.clear();
        contents.header.clear();
        if !user_header.is_empty() {
            ucs::mem::refill(&mut contents.header, user_header);
        }
        ActiveMessage(contents)
    }
}
