//! The engine under the safe API and the C ABI: operations on borrowed memory, with no callbacks.
//!
//! A post answers [`Posted::Done`], or [`Posted::Pending`] and later gives exactly one [`Completion`] with the
//! caller's cookie. [`Engine::progress`] moves data, and [`Engine::next_notice`] then hands over what happened,
//! so the caller's code never runs while the engine is borrowed. The exception is [`Pack`](crate::Pack) and
//! [`Unpack`](crate::Unpack), which must neither use the engine nor unwind.
//!
//! The promise behind every `unsafe` here is the same: the memory of a [`Source`] or [`Sink`] stays valid, and
//! is otherwise left alone, until the post has answered `Done` or an error, or its completion has been handed
//! over, or the engine has been shut down or dropped.

pub use ucs::mem::Span;
pub use uct::Arm;
pub use uct::cm::ListenerId;

pub use crate::am::{ActiveMessage, AmFlags, AmPayload};
pub use crate::data::{Sink, Source};
pub use crate::engine::express::Polled;
pub use crate::engine::notice::{Completion, Notice, Posted};
pub use crate::engine::sleep::Waker;
pub use crate::engine::{CloseMode, EndpointId, EndpointOptions, Engine, OpId};
pub use crate::tag::{MessageId, Probed};
pub use crate::wire::address::{HEADER_LEN, address_len, worker_id};
pub use crate::wireup::calls::ConnectionRequest;
