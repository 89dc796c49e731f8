//! What only the double can show: counts of the driver's calls, injected errors, and a card's view of a GPU.

mod calls;
mod cards;
mod errors;
mod gpu_direct;
mod loading;
mod strictness;

const OUT_OF_MEMORY: u32 = 2;
const MAP_FAILED: u32 = 205;
const ILLEGAL_ADDRESS: u32 = 700;
const NOT_SUPPORTED: u32 = 801;
