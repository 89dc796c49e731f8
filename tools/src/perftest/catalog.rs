//! The tests, under the names that UCX gives them.

use clap::builder::PossibleValue;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The layer that a test drives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// One interface of `uct`.
    Transport,
    /// A worker of `ucp`.
    Protocol,
}

/// What a test does once in each iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Tag,
    TagSync,
    Stream,
    ActiveMessage,
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
}

impl Op {
    /// Whether the other side receives it.
    pub fn is_message(self) -> bool {
        matches!(self, Self::Tag | Self::TagSync | Self::Stream | Self::ActiveMessage)
    }

    pub fn is_atomic(self) -> bool {
        self == Self::Add || self.fetches()
    }

    /// Whether it is an atomic operation that returns the word's old value.
    pub fn fetches(self) -> bool {
        matches!(self, Self::FetchAdd | Self::Swap | Self::CompareSwap)
    }
}

/// How iterations follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// The two sides take turns.
    PingPong,
    /// One side starts each operation when the last is over.
    OneByOne,
    /// One side keeps a window of operations under way.
    Flood,
}

/// A test. It travels as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub name: &'static str,
    pub api: Api,
    pub op: Op,
    pub pattern: Pattern,
    pub title: &'static str,
}

#[rustfmt::skip]
const TESTS: &[Test] = {
    use {Api::*, Op::*, Pattern::*};
    const fn test(name: &'static str, api: Api, op: Op, pattern: Pattern, title: &'static str) -> Test {
        Test { name, api, op, pattern, title }
    }
    &[
        test("tag_lat",      Protocol,  Tag,           PingPong, "latency of tagged messages"),
        test("tag_bw",       Protocol,  Tag,           Flood,    "bandwidth and rate of tagged messages"),
        test("tag_sync_lat", Protocol,  TagSync,       PingPong, "latency of synchronous tagged messages"),
        test("tag_sync_bw",  Protocol,  TagSync,       Flood,    "bandwidth and rate of synchronous tagged messages"),
        test("stream_lat",   Protocol,  Stream,        PingPong, "latency of a stream"),
        test("stream_bw",    Protocol,  Stream,        Flood,    "bandwidth of a stream"),
        test("ucp_am_lat",   Protocol,  ActiveMessage, PingPong, "latency of active messages"),
        test("ucp_am_bw",    Protocol,  ActiveMessage, Flood,    "bandwidth and rate of active messages"),
        test("ucp_put_lat",  Protocol,  Put,           PingPong, "latency of puts"),
        test("ucp_put_bw",   Protocol,  Put,           Flood,    "bandwidth and rate of puts"),
        test("ucp_get",      Protocol,  Get,           OneByOne, "latency and bandwidth of gets"),
        test("ucp_add",      Protocol,  Add,           Flood,    "rate of atomic adds"),
        test("ucp_fadd",     Protocol,  FetchAdd,      OneByOne, "latency of atomic fetch-and-add"),
        test("ucp_swap",     Protocol,  Swap,          OneByOne, "latency of atomic swap"),
        test("ucp_cswap",    Protocol,  CompareSwap,   OneByOne, "latency of atomic compare-and-swap"),
        test("am_lat",       Transport, ActiveMessage, PingPong, "latency of a transport's messages"),
        test("am_bw",        Transport, ActiveMessage, Flood,    "bandwidth and rate of a transport's messages"),
        test("put_lat",      Transport, Put,           PingPong, "latency of a transport's puts"),
        test("put_bw",       Transport, Put,           Flood,    "bandwidth and rate of a transport's puts"),
        test("get",          Transport, Get,           OneByOne, "latency of a transport's gets"),
        test("get_bw",       Transport, Get,           Flood,    "bandwidth and rate of a transport's gets"),
        test("add_lat",      Transport, Add,           PingPong, "latency of a device's atomic add"),
        test("add_mr",       Transport, Add,           Flood,    "rate of a device's atomic add"),
        test("fadd",         Transport, FetchAdd,      OneByOne, "latency of a device's fetch-and-add"),
        test("swap",         Transport, Swap,          OneByOne, "latency of a swap by a device's compare-and-swap"),
        test("cswap",        Transport, CompareSwap,   OneByOne, "latency of a device's compare-and-swap"),
    ]
};

impl clap::ValueEnum for Test {
    fn value_variants<'a>() -> &'a [Self] {
        TESTS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name).help(self.title))
    }
}

impl Serialize for Test {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name)
    }
}

impl<'de> Deserialize<'de> for Test {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        clap::ValueEnum::from_str(&String::deserialize(deserializer)?, false)
            .map_err(serde::de::Error::custom)
    }
}
