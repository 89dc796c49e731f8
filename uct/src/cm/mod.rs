//! Meeting a peer by socket address.
