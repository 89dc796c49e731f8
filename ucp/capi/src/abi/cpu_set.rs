//! Sets of CPUs.

use super::*;

/// How many CPUs a set can name.
pub const UCS_CPU_SETSIZE: usize = 1024;

/// One word of a set.
pub type ucs_cpu_mask_t = c_ulong;

/// One bit for each CPU.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_cpu_set_t {
    pub ucs_bits: [ucs_cpu_mask_t; UCS_CPU_SETSIZE / 64],
}
