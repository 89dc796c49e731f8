//! How threads may share an object.

c_enums! {
    /// Who may call into a worker.
    #[repr(u32)]
    enum ucs_thread_mode_t {
        /// One thread.
        UCS_THREAD_MODE_SINGLE = 0,
        /// Any thread, one at a time.
        UCS_THREAD_MODE_SERIALIZED = 1,
        /// Any threads at once.
        UCS_THREAD_MODE_MULTI = 2,
        UCS_THREAD_MODE_LAST = 3,
    }
}
