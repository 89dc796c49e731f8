//! Atomic operations: what they are, and running them on a CPU.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

mod sealed {
    pub trait Sealed: Sized {
        fn from_low_bits(bits: u64) -> Self;
    }
}

/// A number that atomic operations work on: `u32` or `u64`.
pub trait Word: sealed::Sealed + Copy + Default + Into<u64> + Send + 'static {}

impl Word for u32 {}
impl Word for u64 {}

impl sealed::Sealed for u32 {
    fn from_low_bits(bits: u64) -> Self {
        bits as u32
    }
}

impl sealed::Sealed for u64 {
    fn from_low_bits(bits: u64) -> Self {
        bits
    }
}

/// What to do to a word, in one indivisible step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ucp_atomic_op_t")]
#[non_exhaustive]
pub enum AtomicOp<W> {
    /// Adds, and wraps round.
    Add(W),
    /// Keeps the bits that the operand has.
    And(W),
    /// Sets the bits that the operand has.
    Or(W),
    /// Flips the bits that the operand has.
    Xor(W),
    /// Stores the operand.
    Swap(W),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// The value to look for.
        expected: W,
        /// The value to store.
        new: W,
    },
}

/// An [`AtomicOp`] of either width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AnyAtomic {
    pub op: AtomicOp<u64>,
    /// In bytes: 4 or 8.
    width: u8,
}

macro_rules! run {
    ($op:expr, $word:expr) => {
        match $op {
            AtomicOp::Add(operand) => $word.fetch_add(operand as _, SeqCst),
            AtomicOp::And(operand) => $word.fetch_and(operand as _, SeqCst),
            AtomicOp::Or(operand) => $word.fetch_or(operand as _, SeqCst),
            AtomicOp::Xor(operand) => $word.fetch_xor(operand as _, SeqCst),
            AtomicOp::Swap(operand) => $word.swap(operand as _, SeqCst),
            AtomicOp::CompareSwap { expected, new } => {
                $word.compare_exchange(expected as _, new as _, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
        }
    };
}

impl AnyAtomic {
    #[inline]
    pub fn new<W: Word>(op: AtomicOp<W>) -> Self {
        let op = match op {
            AtomicOp::Add(operand) => AtomicOp::Add(operand.into()),
            AtomicOp::And(operand) => AtomicOp::And(operand.into()),
            AtomicOp::Or(operand) => AtomicOp::Or(operand.into()),
            AtomicOp::Xor(operand) => AtomicOp::Xor(operand.into()),
            AtomicOp::Swap(operand) => AtomicOp::Swap(operand.into()),
            AtomicOp::CompareSwap { expected, new } => {
                AtomicOp::CompareSwap { expected: expected.into(), new: new.into() }
            }
        };
        Self { op, width: size_of::<W>() as u8 }
    }

    /// The length of its word.
    #[inline]
    pub fn width(self) -> usize {
        self.width.into()
    }

    /// The code, operand and expected value of the wire.
    pub fn to_fields(self) -> (u8, u64, u64) {
        match self.op {
            AtomicOp::Add(operand) => (0, operand, 0),
            AtomicOp::And(operand) => (1, operand, 0),
            AtomicOp::Or(operand) => (2, operand, 0),
            AtomicOp::Xor(operand) => (3, operand, 0),
            AtomicOp::Swap(operand) => (4, operand, 0),
            AtomicOp::CompareSwap { expected, new } => (5, new, expected),
        }
    }

    pub fn from_fields(code: u8, width: u8, operand: u64, expected: u64) -> Option<Self> {
        let op = match code {
            0 => AtomicOp::Add(operand),
            1 => AtomicOp::And(operand),
            2 => AtomicOp::Or(operand),
            3 => AtomicOp::Xor(operand),
            4 => AtomicOp::Swap(operand),
            5 => AtomicOp::CompareSwap { expected, new: operand },
            _ => return None,
        };
        matches!(width, 4 | 8).then_some(Self { op, width })
    }

    /// Runs it on `word`, and returns the value before.
    ///
    /// # Safety
    /// `word` is writable, and aligned to the width.
    #[inline(always)]
    pub(super) unsafe fn run(self, word: *mut u8) -> u64 {
        // SAFETY: the caller promises that the word is writable and aligned.
        unsafe {
            match self.width {
                4 => run!(self.op, AtomicU32::from_ptr(word.cast())).into(),
                _ => run!(self.op, AtomicU64::from_ptr(word.cast())),
            }
        }
    }

    /// What it turns the 64-bit value `old` into.
    pub fn applied_to(self, old: u64) -> u64 {
        let word = AtomicU64::new(old);
        run!(self.op, word);
        word.into_inner()
    }
}
