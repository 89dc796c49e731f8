//! `rc_verbs`: one reliable queue pair for each endpoint.
//!
//! | Part | Job | Thread |
//! |---|---|---|
//! | `handshake`, `carrier`, `retries`, `factory`, `connector` | Connect queue pairs, over datagrams | Background |
//! | `dispatcher` | Hands connections and the device's events to the owner | Both |
//! | `receive` | The shared receive queue and its buffers | Both |
//! | `credits`, `packet` | Flow control, and the format of what is sent | Owner |
//! | `post`, `send_queue`, `requests`, `sender` | Turn posts into work requests, and completions into events | Owner |
//! | `endpoint`, `work_lists`, `table`, `iface` | An endpoint's life, all the endpoints, and the round of polling | Owner |
//! | `exit` | Delivers what was posted, as the process exits | The exiting one |

mod carrier;
mod connector;
mod credits;
mod dispatcher;
mod endpoint;
mod exit;
mod factory;
mod handshake;
mod iface;
mod options;
mod packet;
mod post;
mod receive;
mod requests;
mod retries;
mod send_queue;
mod sender;
mod table;
mod work_lists;

pub(crate) use iface::RcIface;
pub use options::{Handshake, Options};
