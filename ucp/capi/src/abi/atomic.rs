//! Atomic operations.

c_enums! {
    /// Operations of `ucp_atomic_op_nbx`.
    #[repr(u32)]
    enum ucp_atomic_op_t {
        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_OP_LAST = 6,
    }

    /// Operations of `ucp_atomic_post`.
    #[repr(u32)]
    enum ucp_atomic_post_op_t {
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
        UCP_ATOMIC_POST_OP_LAST = 4,
    }

    /// Operations of `ucp_atomic_fetch_nb`.
    #[repr(u32)]
    enum ucp_atomic_fetch_op_t {
        UCP_ATOMIC_FETCH_OP_FADD = 0,
        UCP_ATOMIC_FETCH_OP_SWAP = 1,
        UCP_ATOMIC_FETCH_OP_CSWAP = 2,
        UCP_ATOMIC_FETCH_OP_FAND = 3,
        UCP_ATOMIC_FETCH_OP_FOR = 4,
        UCP_ATOMIC_FETCH_OP_FXOR = 5,
        UCP_ATOMIC_FETCH_OP_LAST = 6,
    }
}
