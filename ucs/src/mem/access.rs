//! Who may do what to a range of memory.

bitflags::bitflags! {
    /// Rights over memory. None implies another.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// This process's operations may read it, as the source of a send or put.
        const LOCAL_READ = 1;
        /// This process's operations may write it, as the target of a receive or get.
        const LOCAL_WRITE = 1 << 1;
        /// A peer with the key may get from it.
        const REMOTE_READ = 1 << 2;
        /// A peer with the key may put to it.
        const REMOTE_WRITE = 1 << 3;
        /// A peer with the key may run atomic operations on it.
        const REMOTE_ATOMIC = 1 << 4;
    }
}

impl Access {
    /// The rights that a key gives to peers.
    pub const REMOTE: Self = Self::REMOTE_READ.union(Self::REMOTE_WRITE).union(Self::REMOTE_ATOMIC);
    /// The rights that need writable pages.
    pub const WRITING: Self = Self::LOCAL_WRITE.union(Self::REMOTE_WRITE).union(Self::REMOTE_ATOMIC);
}
