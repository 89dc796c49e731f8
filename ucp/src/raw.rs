//! The engine under the safe API and the C ABI: operations on borrowed memory, with no callbacks.
//!
//! A post answers [`Posted::Done`], or [`Posted::Pending`] and later gives exactly one [`Completion`] with the
//! caller's cookie. [`Engine::progress`] moves data, and [`Engine::next_notice`] then hands over what happened,
//! so the caller's code never runs while the engine is borrowed. The exception is [`Pack`](crate::Pack) and
//! [`Unpack`](crate::Unpack), which must neither use the engine nor unwind.
//!
//! An engine does nothing between calls. Put it in an [`Attended`], as both APIs do, and a thread stands in for an owner
//! that is away.
//!
//! The promise behind every `unsafe` here is the same: the memory of a [`Source`] or [`Sink`] stays valid, and
//! is otherwise left alone, until the post has answered `Done` or an error, or its completion has been handed
//! over, or the engine has been shut down or dropped. Contiguous and scattered bytes are the host's, unless they are
//! [in a region](Source::in_region) of device memory, which then lasts as long too.

pub use ucs::mem::Span;
#[cfg(feature = "sim")]
pub use ucs::sys::topology::{PciDevice, PciDistance, Topology};
pub use uct::cm::ListenerId;
pub use uct::cuda::may_be_loaded as may_have_device_memory;
#[doc(hidden)]
pub use uct::cuda::may_be_loaded_as_word as may_have_device_memory_as_word;
pub use uct::device::DeviceSpans;
pub use uct::{Arm, Direction};

pub use crate::core::{
    ActiveMessage, AmFlags, AmPayload, Completion, ConnectionRequest, EndpointId, MessageId, Notice, Posted,
    RequestId,
};
pub use crate::dt::{Sink, Source};
pub use crate::proto::rma::lease::LeaseId;
pub use crate::wire::address::{HEADER_LEN, address_len, worker_id};
pub use crate::wireup::CloseMode;
pub use crate::worker::{Attended, EndpointOptions, Engine, Entered, Polled, Probed, Waker};
