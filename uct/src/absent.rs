//! Stands in for the interface of a transport that this build leaves out. It has no values.

use std::os::fd::BorrowedFd;

use ucs::{Result, Status};

use crate::{Arm, Caps, Distance, Ep, EpId, Event, Iface, Post, Slot, Token};

/// An interface that cannot exist.
#[derive(Debug)]
pub enum Absent {}

impl Iface for Absent {
    type Ep<'a> = &'a Self;

    fn caps(&self) -> &Caps {
        match *self {}
    }

    fn address(&self) -> Vec<u8> {
        match *self {}
    }

    fn reach(&self, _: &[u8]) -> Result<Distance> {
        match *self {}
    }

    fn connect(&mut self, _: &[u8], _: &[u8]) -> Result<EpId> {
        match *self {}
    }

    fn ep(&mut self, _: EpId) -> &Self {
        self
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        match *self {}
    }

    fn peer(&self, _: EpId) -> Option<String> {
        match *self {}
    }

    fn arm(&mut self) -> Result<Arm> {
        match *self {}
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        match *self {}
    }
}

impl Ep for &Absent {
    type Slot = Self;

    fn reserve(self, _: usize, _: Token) -> Result<Option<Self>, Status> {
        match *self {}
    }

    fn is_connected(&mut self) -> bool {
        match **self {}
    }

    fn flush(&mut self, _: Token) -> Result<Post, Status> {
        match **self {}
    }

    fn close(&mut self) {}
}

impl Slot for &Absent {
    fn bytes(&mut self) -> &mut [u8] {
        match **self {}
    }

    fn commit(self, _: usize) -> Post {
        match *self {}
    }
}
