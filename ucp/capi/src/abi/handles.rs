//! Handles, whose insides C never sees.

use ucp::raw::ConnectionRequest as ucp_conn_request;
use ucp::{Config as ucp_config, Region as ucp_mem, RemoteKey as ucp_rkey};

/// The room for a name, its final zero included.
pub const UCP_ENTITY_NAME_MAX: usize = 32;

/// Settings for a context.
pub type ucp_config_t = ucp_config;

/// Devices and registered memory, which workers share.
pub type ucp_context_h = *mut ucp_context;

/// A progress engine, with its own queues and address.
pub type ucp_worker_h = *mut ucp_worker;

/// A worker's address: bytes that may be copied to any peer.
pub type ucp_address_t = ucp_address;

/// A connection from a worker to a peer.
pub type ucp_ep_h = *mut ucp_ep;

/// A socket address that takes connections.
pub type ucp_listener_h = *mut ucp_listener;

/// A client that waits to be accepted or rejected.
pub type ucp_conn_request_h = *mut ucp_conn_request;

/// Mapped memory.
pub type ucp_mem_h = *mut ucp_mem;

/// The key to a peer's mapped memory.
pub type ucp_rkey_h = *mut ucp_rkey;

/// A message that a probe found.
pub type ucp_tag_message_h = *mut ucp_recv_desc;

/// Stands for a `Context`.
pub enum ucp_context {}
/// Stands for a `Worker`.
pub enum ucp_worker {}
/// Stands for an `Endpoint`.
pub enum ucp_ep {}
/// Stands for a `Listener`.
pub enum ucp_listener {}
/// Stands for bytes that only the library reads.
pub enum ucp_address {}
/// Stands for a message's number.
pub enum ucp_recv_desc {}
