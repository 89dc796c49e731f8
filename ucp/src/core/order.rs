//! Keeping an endpoint's operations in order: all of them across a fence, and accesses that overlap with none.
//!
//! Order costs nothing while the later operation takes a path on which it cannot overtake the earlier. Otherwise it
//! queues behind a barrier, which is a flush.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use ucs::Status;

use super::RequestId;
use super::ranges::Ranges;

bitflags::bitflags! {
    /// Ways for an access to travel. A direct one is over at once, and has none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Paths: u16 {
        /// The owner's worker does it on arrival, as it takes a message of the user's.
        const MESSAGE = 1;
        /// The owner's worker reads the bytes some time after.
        const MESSAGE_GET = 1 << 1;
        /// The owner's worker passes it on to its card, or to its GPU.
        const RELAYED = 1 << 2;
        /// A device writes, after all its earlier writes.
        const DEVICE_WRITE = 1 << 3;
        /// A device reads, in no known order.
        const DEVICE_GET = 1 << 4;
        /// A device writes, in no known order.
        const DEVICE_OTHER = 1 << 5;
        /// A device reads or writes, and messages do so again if the lane breaks first.
        const REPEATABLE = 1 << 6;
        /// A device writes in no known order, and has done so only once it has answered a later read.
        const DEVICE_RELAXED = 1 << 7;
        /// A batch writes, by any ways and lanes.
        const BATCH_PUT = 1 << 8;
        /// A batch reads in those.
        const BATCH_GET = 1 << 9;
    }
}

impl Paths {
    pub const MESSAGES: Self = Self::MESSAGE.union(Self::MESSAGE_GET).union(Self::RELAYED);
    const DEVICES: Self =
        Self::DEVICE_WRITE.union(Self::DEVICE_GET).union(Self::DEVICE_OTHER).union(Self::DEVICE_RELAXED);
    /// Those on which each access is over once its request is.
    const FETCHES: Self = Self::MESSAGE_GET
        .union(Self::DEVICE_GET)
        .union(Self::REPEATABLE)
        .union(Self::BATCH_PUT)
        .union(Self::BATCH_GET);
    /// Those whose accesses only a batch could overtake, so that their ranges may not be known.
    pub const UNLISTED: Self = Self::DEVICES.difference(Self::DEVICE_GET).union(Self::MESSAGE);

    /// The paths whose accesses this one's cannot overtake.
    #[inline]
    fn follows(self) -> Self {
        if self.intersects(Self::MESSAGES) { Self::MESSAGE } else { self & Self::DEVICE_WRITE }
    }

    /// The paths whose accesses to the same bytes this one's does not wait for, unless there is a fence. What a device
    /// does with two accesses is left to it, and the order of two batches to their user.
    #[inline]
    fn passes(self) -> Self {
        if self.intersects(Self::DEVICES) {
            Self::DEVICES
        } else {
            self.follows() | self & (Self::RELAYED | Self::BATCH_PUT)
        }
    }
}

/// An access, as far as its order goes.
pub(crate) struct Footprint {
    pub path: Paths,
    /// Its addresses in the peer.
    pub range: Range<u64>,
    pub writes: bool,
    /// Whether its own completion shows that it is over.
    pub fetches: bool,
    /// Whether other accesses to its region can take a path other than messages.
    pub has_other_paths: bool,
}

/// Accesses of one kind that a later one could overtake.
#[derive(Debug)]
struct Group {
    path: Paths,
    writes: bool,
    fetches: bool,
    ranges: Ranges,
}

/// The accesses that are under way, in both directions. An endpoint has none until it needs it.
#[derive(Debug, Default)]
struct Pending {
    /// The latest get, and the latest relayed atomic operation, that is being done for the peer.
    serving: [Option<RequestId>; 2],
    groups: Vec<Group>,
    /// How many of the accesses that fetch have yet to end.
    fetches: usize,
}

impl Pending {
    #[inline]
    fn conflicts_with(&mut self, access: &Footprint) -> bool {
        self.groups.iter_mut().any(|group| {
            (group.writes || access.writes)
                && !access.path.passes().contains(group.path)
                && group.ranges.overlaps(&access.range)
        })
    }

    #[inline]
    fn insert(&mut self, access: Footprint) {
        let Footprint { path, writes, fetches, .. } = access;
        let is_its = |group: &Group| (group.path, group.writes, group.fetches) == (path, writes, fetches);
        let index = self.groups.iter().position(is_its).unwrap_or_else(|| {
            self.groups.push(Group { path, writes, fetches, ranges: Ranges::default() });
            self.groups.len() - 1
        });
        self.groups[index].ranges.insert(access.range);
        self.fetches += usize::from(fetches);
    }
}

/// An endpoint's one-sided operations, in both directions.
#[derive(Debug, Default)]
pub(crate) struct Accesses {
    /// The paths of the accesses that are neither known to be over nor behind a barrier.
    pub unflushed: Paths,
    /// Those of them that a fence has followed.
    fenced: Paths,
    pending: Option<Box<Pending>>,
    /// Counts accesses, so that a flush knows whether any came after it.
    pub issued: u32,
    /// The barriers, fences and direct accesses that are queued or under way.
    pub barriers: u32,
    /// How many flushes are under way.
    pub flushes: u32,
    /// How many batches and [repeatable](Paths::REPEATABLE) accesses have left their queue and are not over. Their later
    /// posts would come after a flush's, so that waits for them.
    pub awaited: u32,
    /// A failure that no request has reported, for the user's next flush.
    pub failure: Option<Status>,
    /// The first of the peer's accesses that was refused since its last flush.
    pub refused: Option<Status>,
}

impl Accesses {
    /// Whether no access that is posted now could have to wait for another.
    #[inline]
    pub fn order_nothing(&self) -> bool {
        self.unflushed.is_empty() && self.barriers == 0
    }

    /// Whether a message that is sent now would break a fence.
    #[inline]
    pub fn hold_messages(&self) -> bool {
        !Paths::MESSAGE.contains(self.fenced)
    }

    /// Whether all that was posted is known to have worked, or is for a flush under way to report.
    #[inline]
    pub fn are_over(&self) -> bool {
        self.unflushed.is_empty() && self.failure.is_none()
    }

    /// Notes the latest of the peer's gets, or of its relayed atomic operations.
    pub fn serve(&mut self, id: RequestId, is_relayed: bool) {
        self.pending.get_or_insert_default().serving[usize::from(is_relayed)] = Some(id);
    }

    /// Those two, which may be over.
    pub fn serving(&self) -> impl Iterator<Item = RequestId> + use<> {
        self.pending.as_ref().map_or([None; 2], |pending| pending.serving).into_iter().flatten()
    }

    /// Forgets the accesses so far, which nothing can overtake any more.
    pub fn forget(&mut self) {
        (self.unflushed, self.fenced) = (Paths::empty(), Paths::empty());
        self.pending
            .iter_mut()
            .flat_map(|pending| &mut pending.groups)
            .for_each(|group| group.ranges.clear());
    }

    pub(super) fn fence(&mut self) {
        self.fenced = self.unflushed;
    }

    /// Whether an access could overtake one that it has to follow.
    #[inline]
    pub fn need_barrier(&mut self, access: &Footprint) -> bool {
        !access.path.follows().contains(self.fenced)
            || self.pending.as_mut().is_some_and(|pending| pending.conflicts_with(access))
    }

    /// Notes an access that is about to be posted, and says whether [`fetched`](Self::fetched) has to follow.
    #[inline]
    pub fn insert(&mut self, access: Footprint) -> bool {
        let Footprint { path, fetches, .. } = access;
        self.unflushed |= path;
        self.issued = self.issued.wrapping_add(1);
        let can_be_overtaken = path.intersects(Paths::FETCHES | Paths::RELAYED)
            || (path == Paths::MESSAGE && access.has_other_paths);
        if can_be_overtaken {
            self.pending.get_or_insert_default().insert(access);
        }
        can_be_overtaken && fetches
    }

    /// Notes the end of such an access. Only on an endpoint that `is_sound` does that show it to be over at the peer.
    #[inline]
    pub fn fetched(&mut self, is_sound: bool) {
        let pending = self.pending.as_mut().expect("an access that was noted");
        pending.fetches -= 1;
        if pending.fetches == 0 && is_sound {
            pending.groups.iter_mut().filter(|group| group.fetches).for_each(|group| group.ranges.clear());
            (self.unflushed, self.fenced) = (self.unflushed - Paths::FETCHES, self.fenced - Paths::FETCHES);
        }
    }
}

/// Makes this thread's stores to mapped regions visible before whatever it does next.
#[inline]
pub(crate) fn order_direct_accesses() {
    // SeqCst: pairs with the Acquire in `Region::load`, and with this same fence in the peer.
    fence(Ordering::SeqCst);
}
