//! `rc_verbs`: one reliable queue pair for each endpoint.
//!
//! | Part | Job | Thread |
//! |---|---|---|
//! | `handshake`, `retries`, `factory`, `connector` | Connect queue pairs, over datagrams | Background |
//! | `dispatcher` | Hands connections and the device's events to the owner | Both |
//! | `receive` | The shared receive queue and its buffers | Both |
//! | `credits`, `packet` | Flow control, and the format of what is sent | Owner |
//! | `post`, `send_queue`, `ledger`, `sender` | Turn posts into work requests, and completions into events | Owner |
//! | `endpoint`, `agenda`, `table`, `iface` | An endpoint's life, all the endpoints, and the round of polling | Owner |
//! | `exit` | Delivers what was posted, as the process exits | The exiting one |

mod agenda;
mod connector;
mod credits;
mod dispatcher;
mod endpoint;
mod exit;
mod factory;
mod handshake;
mod iface;
mod ledger;
mod options;
mod packet;
mod post;
mod receive;
mod retries;
mod send_queue;
mod sender;
mod table;

pub(crate) use iface::RcIface;
pub use options::Options;
