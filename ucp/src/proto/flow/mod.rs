//! Flow control: the bounds on what waits at a receiver, and stretching them for a sender that would wait for ever.

pub(crate) mod credit;
pub(crate) mod stall;

use super::{Handler, Proto};

pub(crate) struct FlowControl;

impl Proto for FlowControl {
    const MESSAGES: &[Handler] = &[
        Handler::of::<credit::Grant>(),
        Handler::of::<credit::WantEnvelopes>(),
        Handler::of::<stall::Stalled>(),
        Handler::of::<stall::StallAnswer>(),
    ];
}
